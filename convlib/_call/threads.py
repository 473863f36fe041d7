"""The public functions that get and set the thread count."""

from .._cpu.runtime import openmp
from .._cpu.runtime.threads import MAX_THREAD_COUNT, configure_thread_count
from .arguments import parse_int


def set_num_threads(n: int) -> None:
    """Use up to `n` threads in every later call of this process. Results do not depend on it.

    >>> convlib.set_num_threads(convlib.get_num_threads())
    """
    n = parse_int("n", n)
    if not 1 <= n <= MAX_THREAD_COUNT:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREAD_COUNT}, but got {n}")
    configure_thread_count(n)


def get_num_threads() -> int:
    """The maximum number of threads that a call uses.

    Until `set_num_threads` is called, it follows ``OMP_NUM_THREADS``, or else CPU affinity and
    the container's quota. ``threadpoolctl`` limits it in either case.

    >>> convlib.get_num_threads() >= 1
    True
    """
    return openmp.get_thread_count()
