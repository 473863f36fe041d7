"""Runs SciPy's own linear filters on convlib, for every caller in the process."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from . import ndimage, signal
from ._call.settings import SettingStack
from ._scipy.dispatch import Dispatcher
from ._scipy.names import import_scipy_module, list_function_names
from ._scipy.patching import compile_with_prologue

__all__ = ["disable", "enable"]


class _Patch(NamedTuple):
    function: Callable[..., Any]
    original_code: CodeType
    patched_code: CodeType


@cache
def _create_patches() -> list[_Patch]:
    """The first call holds `_SETTINGS`' lock, so it never reads code that is already patched."""
    patches = []
    for namespace in (vars(ndimage), vars(signal)):
        for name in list_function_names(namespace):
            # With SciPy's array API support, the public name is a wrapper of this function.
            function = inspect.unwrap(getattr(import_scipy_module(namespace), name))
            dispatcher = Dispatcher(namespace[name], list(inspect.signature(function).parameters))
            code = compile_with_prologue(function, dispatcher)
            patches.append(_Patch(function, function.__code__, code))
    return patches


def _apply_setting(is_enabled: bool) -> None:
    for patch in _create_patches():
        patch.function.__code__ = patch.patched_code if is_enabled else patch.original_code


_SETTINGS = SettingStack(False, _apply_setting)


def enable() -> AbstractContextManager[Any]:
    """Run the functions of SciPy that `convlib.ndimage` and `convlib.signal` implement on convlib.

    This affects all threads and all callers, however and whenever they imported the functions. It
    holds until `disable`, or the end of a ``with`` block, which removes that block's setting alone.

    Results differ from SciPy's by rounding, and by NaN that does not spread. SciPy still computes
    integer results, small calls, and calls on anything but NumPy arrays and lists.

    >>> from scipy.ndimage import gaussian_filter
    >>> with convlib.scipy.enable():
    ...     gaussian_filter(np.ones((512, 512), "float32"), 2).mean()
    np.float32(1.0)
    """
    # Importing under the lock could deadlock with a thread that forks during its own import.
    for module in (ndimage, signal):
        import_scipy_module(vars(module))
    return _SETTINGS.push(True)


def disable() -> None:
    """Restore SciPy's functions. `convlib.ndimage` and `convlib.signal` still run on convlib.

    >>> convlib.scipy.disable()
    """
    _SETTINGS.reset()
