"""Runs the tests that SciPy and scikit-image ship, under `convlib.scipy.enable`.

scikit-image's wheels contain no tests from 0.26 on. `make optional-packages` therefore installs an
earlier release into a separate directory, which ``CONVLIB_SKIMAGE_TESTS`` can override.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from ..processes import run_python

pytest.importorskip("scipy", "1.17")
pytest.importorskip("hypothesis")

SKIMAGE_DIRECTORY = os.environ.get("CONVLIB_SKIMAGE_TESTS", f"{sys.prefix}/skimage-tests")
COMMAND = ["-m", "pytest", "-q", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider"]
COMMAND += [f"--confcutdir={sys.prefix}", "--tb=line", "-rfE", "--disable-warnings", "--pyargs"]
# These tests compare rounding bit for bit, or to less than one unit in the last place.
BITWISE_TESTS = {
    "scipy.ndimage": "test_gaussian_laplace01 test_gaussian_laplace02 "
    "test_multiple_modes_sequentially",
    # `test_subpix_border` expects an order among peaks that are equal apart from rounding.
    "skimage.feature": "test_hessian_matrix_order test_subpix_border",
    "skimage.filters": "test_preserve_range",
}
SAMPLED_MODULES = [
    "scipy.ndimage.tests.test_filters",
    "skimage.metrics.tests.test_structural_similarity",
]
PACKAGES = ["scipy.ndimage", "scipy.signal"]
PACKAGES += [f"skimage.{n}" for n in ("feature", "filters", "metrics", "restoration", "transform")]


def run_tests(module, *options):
    """Returns pytest's output, and the IDs of the tests that failed."""
    process = run_python(*COMMAND, module, *options, PYTHONPATH=SKIMAGE_DIRECTORY)
    assert process.returncode in (0, 1), process.stdout[-5000:] + process.stderr
    return process.stdout, set(
        re.findall(r"(?m)^(?:FAILED|ERROR) (.*?)(?: - .*)?$", process.stdout)
    )


def get_function_name(test_id):
    return test_id.partition("[")[0].rpartition("::")[2]


def check_suite(module, *options):
    if module.startswith("skimage"):
        pytest.importorskip("skimage")  # The separate release uses this one's dependencies.
        if not Path(SKIMAGE_DIRECTORY, "skimage").exists():
            pytest.skip("needs scikit-image's tests: run `make optional-packages`")
    stdout, failed_ids = run_tests(module, "-p", "tests.filters.enable_plugin", *options)
    assert int(re.search(r"convlib computed (\d+) calls", stdout)[1]) >= 20
    bitwise_names = BITWISE_TESTS.get(module.partition(".tests")[0], "").split()
    failed_ids = {i for i in failed_ids if get_function_name(i) not in bitwise_names}
    if failed_ids:  # A test that also fails without `enable` does not count.
        selection = " or ".join(map(get_function_name, failed_ids))
        assert failed_ids <= run_tests(module, "-k", selection)[1], stdout[-5000:]


@pytest.mark.parametrize("module", SAMPLED_MODULES)
def test_sample_of_suite_passes_under_enable(module):
    check_suite(module, "--max-cases=2")


@pytest.mark.sweep
@pytest.mark.parametrize("package", PACKAGES)
def test_suite_passes_under_enable(package):
    check_suite(package, "--max-cases=100")
