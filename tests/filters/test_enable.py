"""`convlib.scipy.enable`: which callers it reaches, and that they get SciPy's results."""

import inspect
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import convlib

from ..processes import capture_stdout
from .cases import (
    DTYPES,
    NDIMAGE_FUNCTIONS,
    SIGNAL_FUNCTIONS,
    assert_matches,
    draw_choice,
    make_image_case,
    make_signal_case,
    promote_to_float64,
    scipy,
)
from .dispatch_records import record_convlib_calls

ndimage, signal = scipy.ndimage, scipy.signal
FUNCTIONS = [getattr(ndimage, name) for name in NDIMAGE_FUNCTIONS]
FUNCTIONS += [getattr(signal, name) for name in [*SIGNAL_FUNCTIONS, "lfilter"]]
IMAGE = np.random.default_rng(0).random((400, 400))
SAMPLES, KERNEL = np.tile(IMAGE.ravel(), 4), IMAGE[:3, :3] - 0.5


def run_call(call):
    """Returns the result or the exception's type and message, and the warnings."""
    # SciPy casts uninitialized memory in `signal.correlate`, about which NumPy sometimes warns.
    with warnings.catch_warnings(record=True) as caught, np.errstate(invalid="ignore"):
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = (type(error), str(error))
    return result, [(w.category, str(w.message), w.filename, w.lineno) for w in caught]


def run_enabled(call, accepts_small_calls=False):
    """Returns `run_call`'s pair under `enable`, and the functions that convlib computed."""
    with convlib.scipy.enable(), record_convlib_calls([], accepts_small_calls) as function_names:
        return *run_call(call), function_names


def is_enabled():
    with record_convlib_calls([]) as function_names:
        ndimage.gaussian_filter(IMAGE, 2)
    return function_names == ["gaussian_filter"]


def test_references_taken_before_and_during_a_block_follow_the_setting():
    earlier = partial(ndimage.gaussian_filter, IMAGE, 2)
    scipy_result, convlib_result = earlier(), convlib.ndimage.gaussian_filter(IMAGE, 2)
    assert (scipy_result != convlib_result).any()
    with convlib.scipy.enable():
        later = partial(ndimage.gaussian_filter, IMAGE, 2)
        np.testing.assert_array_equal([earlier(), later()], [convlib_result] * 2)
    np.testing.assert_array_equal([earlier(), later()], [scipy_result] * 2)


def test_functions_keep_their_metadata_and_are_restored():
    def get_metadata():
        return [
            (inspect.getfullargspec(f), f.__doc__, pickle.dumps(f), inspect.getsourcelines(f))
            for f in map(inspect.unwrap, FUNCTIONS)
        ]

    def get_code():
        return [inspect.unwrap(function).__code__ for function in FUNCTIONS]

    metadata, code = get_metadata(), get_code()
    convlib.scipy.enable()
    try:
        assert not set(code) & set(get_code())
        assert get_metadata() == metadata
    finally:
        convlib.scipy.disable()
    assert get_code() == code


def test_blocks_may_nest_and_end_in_any_order():
    first, second = convlib.scipy.enable(), convlib.scipy.enable()
    first.__exit__(None, None, None)
    with second:
        with convlib.scipy.enable():
            convlib.scipy.disable()
            assert not is_enabled()
        assert is_enabled()
    assert not is_enabled()


def test_threads_may_filter_while_others_switch():
    expected = convlib.ndimage.gaussian_filter(IMAGE, 1)

    def filter_in_block(_):
        ndimage.gaussian_filter(IMAGE[:100], 1)
        with convlib.scipy.enable():
            return (ndimage.gaussian_filter(IMAGE, 1) == expected).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(filter_in_block, range(60)))
    assert not is_enabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_inherits_the_setting_and_can_change_it():
    code = """
        import os, convlib
        from scipy.ndimage import gaussian_filter
        x = np.random.default_rng(0).random((400, 400))
        scipy_result, convlib_result = gaussian_filter(x, 2), convlib.ndimage.gaussian_filter(x, 2)
        convlib.scipy.enable()
        if not os.fork():
            is_inherited = (gaussian_filter(x, 2) == convlib_result).all()
            convlib.scipy.disable()
            os._exit(0 if is_inherited and (gaussian_filter(x, 2) == scipy_result).all() else 1)
        print(os.wait()[1], (gaussian_filter(x, 2) == convlib_result).all())
    """
    assert capture_stdout(code, SCIPY_ARRAY_API="1") == "0 True"


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_differ_only_by_rounding(seed):
    rng, computed_names = np.random.default_rng(seed), set()
    cases = [make_image_case(rng, name, (1, 2, 2, 3), 2000) for name in NDIMAGE_FUNCTIONS * 25]
    for case in cases:
        if case.name in ("correlate", "convolve"):
            # In other modes, SciPy reads out of bounds if a kernel is far longer than an axis.
            case.options["mode"] = "constant"
        case.options["output"] = draw_choice(rng, [None] * 16 + DTYPES)
    for case in cases + [make_signal_case(rng, name) for name in SIGNAL_FUNCTIONS * 25]:
        call = partial(case.run_scipy, *case.operands)
        expected, expected_warnings = run_call(call)
        actual, actual_warnings, function_names = run_enabled(call, accepts_small_calls=True)
        assert actual_warnings == expected_warnings, case
        if not function_names:
            np.testing.assert_equal(actual, expected, repr(case))
            continue
        computed_names.add((case.module, *function_names))
        assert actual.dtype == expected.dtype, (case, expected)
        scales = [abs(promote_to_float64(x)).max() + 1 for x in case.operands]
        has_float32 = any(x.dtype.char in "fF" for x in (actual, *case.operands))
        assert_matches(
            actual, promote_to_float64(expected), has_float32, case, 10 * np.prod(scales)
        )
    assert len(computed_names) == len(NDIMAGE_FUNCTIONS + SIGNAL_FUNCTIONS)


def filter_in_place(function, *arguments):
    image = IMAGE.copy()
    return function(image, *arguments, output=image)


CONVLIB_CALLS = {
    "float output": lambda: ndimage.sobel((IMAGE * 255).astype("uint8"), output=float),
    "lists": lambda: ndimage.correlate(IMAGE.tolist(), KERNEL.tolist()),
    "in place": lambda: filter_in_place(ndimage.gaussian_filter, 2),
    "tiny weights": lambda: ndimage.correlate(IMAGE * 1e16, [[1e-16, 1e-15, 1e-16j + 1e-15]]),
    "keyword options": lambda: ndimage.gaussian_laplace(IMAGE, 2, truncate=2),
    "savgol_filter": lambda: signal.savgol_filter(SAMPLES, 31, 3),
    "filtfilt": lambda: signal.filtfilt(signal.firwin(31, 0.2), 1, SAMPLES),
    "decimate": lambda: signal.decimate(SAMPLES, 4, ftype="fir"),
}
SCIPY_CALLS = {
    "small": lambda: ndimage.gaussian_filter(IMAGE[:16, :16], 2),
    "integer result": lambda: ndimage.gaussian_filter((IMAGE * 255).astype("uint8"), 2),
    "integer output": lambda: ndimage.sobel(IMAGE * 255, output="uint8"),
    "boolean result": lambda: ndimage.uniform_filter(IMAGE > 0.1),
    "integer wraparound": lambda: signal.convolve2d(*[np.full((40, 40), 9, "int8")] * 2),
    "masked": lambda: ndimage.gaussian_filter(np.ma.masked_less(IMAGE, 0.5), 2),
    "subclass": lambda: ndimage.gaussian_laplace(IMAGE.view(np.recarray), 2),
    "float16": lambda: ndimage.gaussian_filter(IMAGE.astype("float16"), 2),
    "long double": lambda: signal.fftconvolve(IMAGE.astype(np.longdouble), KERNEL),
    "overwritten input": lambda: filter_in_place(ndimage.laplace),
    "tiny 1-D weights": lambda: ndimage.correlate1d(IMAGE, [1e-20, 2e-20, 3e-20]),
    "complex promotion warning": lambda: ndimage.correlate(IMAGE, KERNEL * 1j, output=float),
    "NaN warning": lambda: signal.convolve(IMAGE, KERNEL * np.nan, method="fft"),
    "invalid mode": lambda: ndimage.gaussian_filter(IMAGE, 2, mode="edge"),
    "invalid output": lambda: ndimage.laplace(IMAGE, np.empty(3)),
    "skip_nan": lambda: ndimage.gaussian_filter(IMAGE, 2, skip_nan=True),
    "beyond a limit": lambda: ndimage.gaussian_filter1d(IMAGE, 5, order=257),
    "feedback": lambda: signal.lfilter([1, 2], [1, 0.5], SAMPLES),
}


@pytest.mark.parametrize("name", CONVLIB_CALLS)
def test_eligible_call_runs_on_convlib(name):
    actual, actual_warnings, function_names = run_enabled(CONVLIB_CALLS[name])
    assert function_names
    assert not actual_warnings
    assert_matches(actual, CONVLIB_CALLS[name](), False, name)


@pytest.mark.parametrize("name", SCIPY_CALLS)
def test_other_call_has_scipys_bits_errors_and_warnings(name):
    *actual, function_names = run_enabled(SCIPY_CALLS[name])
    assert not function_names
    np.testing.assert_equal(tuple(actual), run_call(SCIPY_CALLS[name]))


def test_method_oa_is_accepted_only_if_scipy_accepts_it():
    call = partial(signal.convolve, IMAGE, KERNEL, method="oa")
    expected, actual = run_call(call)[0], run_enabled(call)[0]
    if isinstance(expected, tuple):
        assert actual == expected
    else:
        assert_matches(actual, expected, False, "oa")
