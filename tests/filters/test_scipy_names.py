"""The public names of SciPy's modules resolve through `convlib.ndimage` and `convlib.signal`."""

import pytest

import convlib

from ..processes import capture_stdout
from .cases import NDIMAGE_FUNCTIONS, SIGNAL_FUNCTIONS, scipy

IMPLEMENTED = {"ndimage": NDIMAGE_FUNCTIONS, "signal": [*SIGNAL_FUNCTIONS, "lfilter"]}


@pytest.mark.parametrize("module_name", IMPLEMENTED)
def test_every_other_name_is_scipys_object(module_name):
    module, scipy_module = getattr(convlib, module_name), getattr(scipy, module_name)
    imported = {}
    exec(f"from convlib.{module_name} import *", imported)
    assert set(imported) - {"__builtins__"} == set(scipy_module.__all__) <= set(dir(module))
    for name in scipy_module.__all__:
        assert imported[name] is getattr(module, name)
        if name in IMPLEMENTED[module_name]:
            assert imported[name].__module__ == module.__name__
        else:
            assert imported[name] is getattr(scipy_module, name)
    with pytest.raises(AttributeError, match="no attribute 'misspelled'"):
        _ = module.misspelled


def test_scipy_is_imported_only_on_first_use():
    code = """
        import sys, convlib.scipy
        from convlib.ndimage import gaussian_filter
        gaussian_filter(convlib.signal.lfilter([1, 2], 1.0, [3, 4]), 1)
        convlib.scipy.disable()
        print("scipy" in sys.modules)
        from convlib.ndimage import label
        print(label([1, 0, 1])[1])
    """
    assert capture_stdout(code).split() == ["False", "2"]


def test_error_without_scipy_says_to_install_it():
    code = """
        import sys
        sys.modules["scipy"] = None
        from convlib import ndimage
        from convlib.ndimage import *
        print(laplace([0, 1]), len(ndimage.__all__), "label" in dir(ndimage))
        try:
            ndimage.label
        except AttributeError as error:
            print(error)
    """
    summary, message = capture_stdout(code).splitlines()
    assert summary == "[ 1 -1] 13 False"
    assert "'label'" in message
    assert "pip install scipy" in message
