"""A pytest plugin that prints each failure at once, so that a killed run's log contains it."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
