"""Settings, test selection and fixtures for the tests and the docstring examples."""

import os
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest

import convlib
from tests.backends import BACKENDS, CPU_BACKENDS, CpuBackend, RealGpuBackend

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    _COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=40, derandomize=True, **_COMMON)
    settings.register_profile("full", max_examples=100, derandomize=True, **_COMMON)
    settings.register_profile("long", max_examples=3000, **_COMMON)

    def pytest_collectstart():
        """Reload the profile before each file: importing PyTorch's test tools replaces it."""
        settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


_MIN_CASE_COUNT = 4  # of each test function in `make test`
_MISSING_PACKAGE = re.compile(r"No module named '(hypothesis|ml_dtypes|threadpoolctl)'")
# If set, the tests that this file lists are deselected, and each test that passes is appended.
_PASSED_TESTS_PATH = os.environ.get("CONVLIB_PASSED_TESTS")


def pytest_addoption(parser):
    description = "run only COUNT of the cases that conftest.py marks as sweeps"
    parser.addoption("--sample", type=int, metavar="COUNT", help=description)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip a file that imports a package which an offline machine may lack."""
    report = yield
    if report.failed and (missing := _MISSING_PACKAGE.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, f"Skipped: needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Give all skips for a missing GPU one location, so that the summary has one line for them."""
    report = yield
    if report.skipped and "not run on a GPU" in report.longreprtext:
        report.longrepr = (__file__, 1, report.longrepr[2])
    return report


def _identify_value(value):
    """All instruction sets count as one value of a parameter."""
    return "cpu" if isinstance(value, CpuBackend) else id(value)


def _select_sweeps(items):
    """The `items` that `make test` omits, in the pseudorandom order of their IDs' checksums.

    `make test` runs `_MIN_CASE_COUNT` cases of each test function, and more until every value of
    every parameter has occurred. It runs each case on one instruction set.
    """
    case_counts, covered_values, covered_cases, sweeps = Counter(), set(), set(), []
    for item in sorted(items, key=lambda item: crc32(item.nodeid.encode())):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        # Cases for a real GPU are sampled separately, since most machines skip them.
        needs_gpu = any(isinstance(value, RealGpuBackend) for value in params.values())
        test = (item.nodeid.partition("[")[0], needs_gpu)
        values = frozenset((test, name, _identify_value(value)) for name, value in params.items())
        is_redundant = case_counts[test] >= _MIN_CASE_COUNT and values <= covered_values
        if is_redundant or (test, values) in covered_cases:
            sweeps.append(item)
        else:
            case_counts[test] += 1
            covered_values |= values
            covered_cases.add((test, values))
    return sweeps


def _deselect_items(config, items, is_deselected):
    config.hook.pytest_deselected(items=list(filter(is_deselected, items)))
    items[:] = [item for item in items if not is_deselected(item)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    sweeps = _select_sweeps([item for item in items if not item.get_closest_marker("sweep")])
    for item in sweeps:
        item.add_marker("sweep")
    if (count := config.getoption("sample")) is not None:
        sample = set(sweeps[:count])
        _deselect_items(config, items, lambda item: item not in sample)
    if _PASSED_TESTS_PATH and Path(_PASSED_TESTS_PATH).exists():
        passed_ids = set(Path(_PASSED_TESTS_PATH).read_text().splitlines())
        _deselect_items(config, items, lambda item: item.nodeid in passed_ids)


def pytest_terminal_summary(terminalreporter, config):
    if _PASSED_TESTS_PATH and not hasattr(config, "workerinput"):  # Not in a pytest-xdist worker.
        with open(_PASSED_TESTS_PATH, "a") as file:
            for report in terminalreporter.stats.get("passed", []):
                # pytest-xdist appends "@" and the name of the test's group to its ID.
                print(re.sub(r"@\w+$", "", report.nodeid), file=file)


@pytest.fixture(autouse=True)
def _doctest_globals(doctest_namespace):
    doctest_namespace.update(np=np, convlib=convlib)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with request.param.activate():
        yield request.param


@pytest.fixture(params=CPU_BACKENDS, ids=lambda backend: backend.name)
def cpu(request):
    with request.param.activate():
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
