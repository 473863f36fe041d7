"""A pytest plugin under which SciPy's own tests call convlib's functions.

test_scipy_suite.py runs a sample. For every case, run its `COMMAND` without ``--max-cases``.
"""

import inspect
import re
from collections import Counter
from zlib import crc32

import pytest
import scipy.ndimage
import scipy.signal
from scipy._lib._array_api import xp_capabilities_table

import convlib

from .cases import NDIMAGE_FUNCTIONS, SIGNAL_FUNCTIONS

FUNCTION_NAMES = {*NDIMAGE_FUNCTIONS, *SIGNAL_FUNCTIONS}
# Patterns of the tests that must fail, keyed by the difference in docs/scipy.md that explains them.
KNOWN_DIFFERENCES = {
    "integers are rounded once": "generic_laplace01.*int"
    "|gaussian_(laplace|gradient_magnitude)0.*int32"
    "|uniform_filter1d_roundoff_errors",
    "integers saturate": r"(prewitt|sobel)0[123].*uint|CorrelateReal::test_(method|rank3).*int8",
    "NaN stays local, so there is no warning": "fft_nan",
    "floating results are rounded once": "gaussian_laplace0.*(float32|complex64)"
    "|multiple_modes_sequentially",
    "float16 is accepted": "gaussian_filter_float16",
    "long double is rejected": "convolve_longdtype_input",
}


def pytest_configure():
    """Importing this module must not patch SciPy, since doctest collection imports it too."""
    for baseline, module in ((scipy.ndimage, convlib.ndimage), (scipy.signal, convlib.signal)):
        for name in FUNCTION_NAMES & vars(module).keys():
            replacement = getattr(module, name)
            xp_capabilities_table[replacement] = xp_capabilities_table[getattr(baseline, name)]
            setattr(baseline, name, replacement)


def _calls_convlib(item):
    # These tests compare `resample_poly` bitwise with SciPy's internal resampling.
    if "Decimate" in item.nodeid:
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if functions := [value for value in parameters if inspect.isfunction(value)]:
        return any(function.__module__.startswith("convlib") for function in functions)
    identifiers = {*item.function.__code__.co_names, *re.findall(r"\w+", item.name)}
    return bool(identifiers & FUNCTION_NAMES) or bool(
        re.search("Correlate|Upfirdn|resample_methods", item.nodeid)
    )


def pytest_addoption(parser):
    parser.addoption("--max-cases", type=int, default=10**6, help="the sample size for each test")


def pytest_collection_modifyitems(config, items):
    case_counts, selected = Counter(), []
    for item in sorted(filter(_calls_convlib, items), key=lambda item: crc32(item.nodeid.encode())):
        case_counts[item.function] += 1
        if case_counts[item.function] <= config.getoption("max_cases"):
            selected.append(item)
        for reason, pattern in KNOWN_DIFFERENCES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    items[:] = sorted(selected, key=lambda item: item.nodeid)
