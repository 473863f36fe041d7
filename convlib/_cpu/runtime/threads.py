"""The thread count of CPU calls. Importing this module sets its default and the fork handlers."""

import contextlib
import os
import sys
from collections.abc import Iterator

from . import openmp, system

# OpenMP aborts the process if it cannot start a thread, so larger counts are rejected.
MAX_THREAD_COUNT = 1024
_SCIKIT_LEARN_MODULE = "sklearn.utils._openmp_helpers"  # loaded by `import sklearn`


def configure_thread_count(requested_count: int) -> None:
    """Set the thread count. If `requested_count` is zero, the environment determines it."""
    variable = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if variable.isdecimal() and int(variable):
        openmp.set_thread_counts(requested_count, min(int(variable), MAX_THREAD_COUNT), 0)
    else:
        quota_count = system.read_cpu_quota() or MAX_THREAD_COUNT
        openmp.set_thread_counts(requested_count, openmp.get_processor_count(), quota_count)


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Within this context, the calls that this thread makes are single-threaded."""
    previous_limit = openmp.set_thread_limit(1)
    try:
        yield
    finally:
        openmp.set_thread_limit(previous_limit)


system.allow_several_openmp_libraries()
configure_thread_count(0)
# scikit-learn may have started workers in a parent process that forked before `prepare_for_fork`
# was registered. Its runtime would then wait for them forever.
if not (_SCIKIT_LEARN_MODULE in sys.modules and system.may_be_forked()):
    openmp.share_threads_with(_SCIKIT_LEARN_MODULE)
system.register_fork_handlers(openmp.prepare_for_fork, openmp.reset_after_fork)
