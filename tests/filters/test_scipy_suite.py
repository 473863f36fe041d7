"""Runs the tests that SciPy ships for these functions against convlib's implementations."""

import os
import re

import pytest

from ..processes import run_python

scipy = pytest.importorskip("scipy", "1.17")
pytest.importorskip("hypothesis")

COMMAND = ["-m", "pytest", "-q", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider"]
COMMAND += ["-p", "tests.filters.scipy_plugin", "--tb=short", "--pyargs"]


@pytest.mark.sweep
@pytest.mark.skipif(not scipy.__version__.startswith("1.17."), reason="the contract is SciPy 1.17")
def test_scipy_suite_fails_only_on_known_differences():
    modules = [
        "ndimage.tests.test_filters",
        "signal.tests.test_signaltools",
        "signal.tests.test_upfirdn",
    ]
    process = run_python(*COMMAND, *[f"scipy.{module}" for module in modules], "--max-cases=30")
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr
    passed_count = int(re.search(r"(\d+) passed", process.stdout)[1])
    assert passed_count > 1000  # The plugin's selection still matches SciPy's tests.
