"""A pytest plugin that runs another project's tests under `convlib.scipy.enable`.

Calls of any size go to convlib, since most tests use small arrays. See test_upstream_suites.py.
"""

from collections import Counter
from zlib import crc32

import pytest

import convlib

from .dispatch_records import record_convlib_calls

_convlib_calls = []


def pytest_addoption(parser):
    parser.addoption("--max-cases", type=int, default=10**6, help="the sample size for each test")


def pytest_collection_modifyitems(config, items):
    case_counts, selected = Counter(), set()
    for item in sorted(items, key=lambda item: crc32(item.nodeid.encode())):
        test = item.nodeid.partition("[")[0]
        case_counts[test] += 1
        if case_counts[test] <= config.getoption("max_cases"):
            selected.add(item)
    items[:] = [item for item in items if item in selected]


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with convlib.scipy.enable(), record_convlib_calls(_convlib_calls, accepts_small_calls=True):
        return (yield)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"convlib computed {len(_convlib_calls)} calls")
    terminalreporter.write_line(str(dict(Counter(_convlib_calls))))
