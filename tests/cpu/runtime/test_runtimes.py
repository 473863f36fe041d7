"""Sharing a process with other OpenMP runtimes. scikit-learn's wheel bundles one."""

import sys

import pytest

from ...processes import capture_stdout, needs_openmp

pytest.importorskip("sklearn")
pytestmark = [needs_openmp, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

HELPERS = """
    import os, signal

    def count_threads():
        return len(os.listdir("/proc/self/task"))

    def run_kmeans():
        from sklearn.cluster import KMeans
        KMeans(2, n_init=1).fit(np.arange(9000.0)[:, None])

    def convolve():
        import convlib
        return round(convlib.conv2d(np.ones((8, 16, 64, 64)), np.ones((16, 16, 3, 3))).mean())

    def run_in_child(function):
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(function())
        return os.waitstatus_to_exitcode(os.wait()[1])
"""


def run_with_helpers(code, **environment):
    return capture_stdout(HELPERS + code, OMP_NUM_THREADS="2", **environment)


@pytest.mark.parametrize(
    "start", ["import convlib, sklearn", "import sklearn, convlib", "convolve()"]
)
def test_scikit_learn_threads_are_shared_and_usable_after_fork(start):
    code = f"""
    {start}
    run_kmeans()
    import convlib
    print(run_in_child(convolve))
    run_kmeans()
    before = count_threads()
    print(convolve(), count_threads() - before, convlib.get_num_threads(), run_in_child(convolve))
    """
    assert run_with_helpers(code).split() == ["144", "144", "0", "2", "144"]


def test_a_first_import_in_a_forked_child_avoids_the_parents_threads():
    assert run_with_helpers("\n    run_kmeans()\n    print(run_in_child(convolve))") == "144"


def test_a_runtime_that_becomes_global_later_is_shared():
    """PyTorch's runtime becomes global in this way, after a wheel has loaded a bundled one."""
    code = """
    import ctypes, glob, importlib.util, convlib
    convolve()
    directory = os.path.dirname(importlib.util.find_spec("sklearn").origin)
    other = ctypes.CDLL(*glob.glob(directory + "/utils/_openmp_helpers*.so"), ctypes.RTLD_GLOBAL)
    import colorsys
    other.omp_set_num_threads(3)
    other.GOMP_parallel(ctypes.CDLL(None).getpid, None, 3, 0)
    before = count_threads()
    print(convlib.get_num_threads(), convolve(), count_threads() - before, run_in_child(convolve))
    """
    assert run_with_helpers(code) == "3 144 0 144"


def test_threadpoolctl_limits_threads_across_an_import():
    code = """
    import convlib, threadpoolctl
    for _ in range(2):
        with threadpoolctl.threadpool_limits(1):
            import sklearn
            print(convlib.get_num_threads(), end=" ")
        print(convlib.get_num_threads(), end=" ")
    """
    assert run_with_helpers(code) == "1 2 1 2"


def test_bound_threads_keep_their_cores_across_an_import():
    code = """
    import convlib
    before = convlib.get_num_threads()
    import sklearn
    print(convlib.get_num_threads() - before)
    """
    assert capture_stdout(code, OMP_PROC_BIND="true") == "0"
