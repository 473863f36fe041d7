"""The Python code that depends on the operating system. system.h has the C code."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # v2 and v1


def _list_quota_files(root: Path) -> Iterator[list[Path]]:
    """Yield the quota files of this process's cgroups and of their ancestors. In a container, only
    the root cgroup may be visible."""
    paths = dict.fromkeys(_QUOTA_FILES, "/")
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    for controller, names in _QUOTA_FILES.items():
        group = PurePosixPath(paths[controller].lstrip("/"))
        for directory in (group, *group.parents):
            yield [root / "sys/fs/cgroup" / controller / directory / name for name in names]


def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the smallest cgroup CPU quota of this process in threads, or None if it has none."""
    quotas = []
    for files in _list_quota_files(root):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(Path.read_text, files)).split())
            quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


def may_be_forked() -> bool:
    """Whether this process may have been forked without `exec`. Only Linux reports it."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return sys.platform != "win32"


def register_fork_handlers(before: Callable[[], None], in_child: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_child=in_child)


def make_fork_safe_lock() -> contextlib.AbstractContextManager[bool]:
    """A reentrant lock that `fork` waits for, so a child never inherits a half-finished change of
    the state that it protects. It lives as long as the process."""
    lock = threading.RLock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def allow_several_openmp_libraries() -> None:
    """Outside Linux, PyTorch and scikit-learn also bundle LLVM's or Intel's runtime, and the second
    copy to start would abort the process. scikit-learn sets the same variable."""
    if sys.platform != "linux":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")
