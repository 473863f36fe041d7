"""A process-wide setting that `enable` calls and overlapping ``with`` blocks change."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar

from .._cpu.runtime.system import make_fork_safe_lock

_Setting = TypeVar("_Setting")


class SettingStack(Generic[_Setting]):
    """The active setting is the latest that has not been removed, or else `default`.

    `apply` is called under a lock with each setting that becomes active.
    """

    def __init__(self, default: _Setting, apply: Callable[[_Setting], None]) -> None:
        self.setting = self._default = default
        self._apply = apply
        self._lock = make_fork_safe_lock()
        # Each key refers to the block that removes the setting. The latest is last.
        self._settings: dict[weakref.ref[Any], _Setting] = {}

    def push(self, setting: _Setting) -> AbstractContextManager[Any]:
        """Activate `setting`. Exiting the returned context manager removes only this setting."""
        block = ExitStack()
        key = weakref.ref(block)
        block.callback(self._remove, key)
        with self._lock:
            # A setting whose block was discarded is never removed, so earlier ones are obsolete.
            entries = list(self._settings.items())
            start = max((i for i, (other, _) in enumerate(entries) if other() is None), default=0)
            self._set_settings(dict(entries[start:]) | {key: setting})
        return block

    def reset(self) -> None:
        """Replace the latest setting by the default."""
        with self._lock:
            latest = list(self._settings)[-1:]
            self._set_settings(self._settings | dict.fromkeys(latest, self._default))

    def _remove(self, key: weakref.ref[Any]) -> None:
        with self._lock:
            self._set_settings({k: v for k, v in self._settings.items() if k is not key})

    def _set_settings(self, settings: dict[weakref.ref[Any], _Setting]) -> None:
        setting = next(reversed(settings.values()), self._default)
        if setting != self.setting:
            self._apply(setting)
        self._settings, self.setting = settings, setting
