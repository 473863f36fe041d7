"""Threads, processes, `explain` and ``python -m convlib``."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convlib
from convlib._common.cache import clear_cache
from convlib._cpu.runtime import openmp

from ... import structured
from ...backends import CPU_BACKENDS, CpuBackend, use_threads
from ...checker import PASSES, draw_array, make_layer
from ...processes import capture_stdout, needs_openmp, run_python
from ...test_layers import LAYERS

X, W = np.ones((4, 16, 64, 64), "float32"), np.ones((16, 16, 3, 3), "float32")


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_results_are_bitwise_equal_for_any_thread_count(cpu, rng, name, pass_kind):
    layer_config = LAYERS[name]
    operands = [
        draw_array(rng, shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    results = set()
    for count in (1, 2, 5):
        with use_threads(count):
            results.add(layer_config.run(cpu, pass_kind, *operands).tobytes())
    assert len(results) == 1


def test_concurrent_calls_match_serial_calls_on_a_cold_cache(cpu, rng):
    calls = [
        (
            layer_config,
            pass_kind,
            *[
                draw_array(rng, shape, "float32")
                for shape in layer_config.get_shapes(pass_kind)[:2]
            ],
        )
        for layer_config in LAYERS.values()
        for pass_kind in PASSES
    ]

    def run(call):
        return call[0].run(cpu, *call[1:]).tobytes()

    serial = list(map(run, calls))
    clear_cache()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, calls)) == serial


@needs_openmp
def test_thread_count_follows_the_environment():
    code = "import convlib; print(convlib.get_num_threads())"
    assert capture_stdout(code, OMP_NUM_THREADS="3") == "3"
    if hasattr(os, "sched_setaffinity"):
        pin = "import os, convlib; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        assert capture_stdout(pin + code) == "1"


CGROUP_V1_FILES = {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/not/mounted", {"cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "c/cpu.max": "1000 100000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/a/b\n3:memory:/c\n0::/", CGROUP_V1_FILES, 3),
        ("4:cpu,cpuacct:/a", CGROUP_V1_FILES | {"cpu/a/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_cpu_quota_is_the_minimum_over_ancestor_cgroups(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert convlib._cpu.runtime.system.read_cpu_quota(tmp_path) == expected


@needs_openmp
def test_threadpoolctl_limits_threads():
    pytest.importorskip("threadpoolctl")
    code = """
        import convlib, threadpoolctl
        for _ in range(2):
            with threadpoolctl.threadpool_limits(1):
                print(convlib.get_num_threads(), end=" ")
            print(convlib.get_num_threads(), end=" ")
            convlib.set_num_threads(5)
    """
    assert capture_stdout(code, OMP_NUM_THREADS="3") == "1 3 1 5"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize("llvm_handles_forks", ["TRUE", "FALSE"])
def test_a_forked_child_can_convolve(llvm_handles_forks):
    code = """
        import os, signal, convlib
        convlib.set_num_threads(2)
        x, w = np.ones((8, 16, 64, 64)), np.ones((16, 16, 3, 3))
        convlib.conv2d(x, w)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(round(convlib.conv2d(x, w).mean()))
        print(os.waitstatus_to_exitcode(os.wait()[1]), round(convlib.conv2d(x, w).mean()))
    """
    assert capture_stdout(code, KMP_INIT_AT_FORK=llvm_handles_forks) == "144 144"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_child_forked_while_another_thread_is_in_an_fft_can_convolve():
    # The thread stops inside a lazily computed property of the FFT's filters until after the fork.
    code = """
        import os, signal, threading, convlib
        from convlib._cpu.fft import filters
        convlib.set_num_threads(1)
        x, compute_quanta = np.ones(30000), filters.compute_quanta
        has_stopped, has_forked = threading.Event(), threading.Event()

        def stop_once(array):
            filters.compute_quanta = compute_quanta
            has_stopped.set()
            has_forked.wait()
            return compute_quanta(array)

        filters.compute_quanta = stop_once
        threading.Thread(target=convlib.conv1d, args=(x[None], x[None, None, :3000])).start()
        assert has_stopped.wait(60)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(convlib.conv1d(x[None], x[None, None, :3000], padding="full")[0, 99]))
        has_forked.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert capture_stdout(code) == "100"


def test_a_first_call_imports_nothing():
    """A child that is forked during an import would inherit that module's lock."""
    code = """
        import sys, convlib
        modules = set(sys.modules)
        for x in np.ones(30000, "f"), np.ones(30000):
            convlib.signal.fftconvolve(x, x[:3000])
            convlib.signal.resample_poly(convlib.ndimage.sobel(x), 2, 3)
        print(set(sys.modules) - modules)
    """
    assert capture_stdout(code) == "set()"


@needs_openmp
def test_an_interrupt_stops_the_other_threads_of_an_fft():
    # The calling thread is idle, and another has hours of work, as in the FFT's direct fallback.
    code = """
        import _thread, signal, threading, convlib
        from convlib._cpu.runtime.scheduler import map_on_threads
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, barrier = np.broadcast_to(np.float32(1), (1, 4096, 10**8)), threading.Barrier(2)

        def convolve(_):
            barrier.wait()
            if threading.get_ident() != threading.main_thread().ident:
                threading.Timer(0.5, _thread.interrupt_main).start()
                convlib.conv1d(x, np.ones((1, 4096, 1000), "f"), precision="strict")

        try:
            map_on_threads(convolve, [0, 1], 2)
        except KeyboardInterrupt:
            print(map_on_threads(abs, [-1, -2, -3], 2), convlib.conv1d([[1, 2]], [[[3, 4]]]))
    """
    assert capture_stdout(code) == "[1, 2, 3] [[11.]]"


@pytest.mark.parametrize(
    "call",
    [
        "convlib.conv1d(x, np.ones((1, 4096, 1000), 'f'), precision='strict')",
        "convlib.grad.conv1d_weight(x, (1, 4096, 1000), x[:, :1, 999:], precision='strict')",
    ],
)
def test_a_long_call_can_be_interrupted_and_releases_the_gil(call):
    # The call would take hours, so only the timer thread's interrupt ends it before the timeout.
    code = f"""
        import _thread, signal, threading, convlib
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A parent may have ignored it.
        x = np.broadcast_to(np.float32(1), (1, 4096, 10**8))
        threading.Timer(0.5, _thread.interrupt_main).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(convlib.conv1d([[1, 2]], [[[3, 4]]]))
    """
    assert capture_stdout(code) == "[[11.]]"


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(
    "layer_config",
    [
        make_layer((1, 3, 1500, 2000), (2, 3, 3, 3), padding=1, mode="reflect"),
        make_layer((1, 1, 5160 * 1024 + 3072), (1, 1, 4096), stride=1024, transposed=True),
        make_layer((1, 64, 300, 300), (64, 64, 3, 3), dilation=100, padding=100),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_workspace_stays_within_the_plan_and_the_limit(layer_config, pass_kind, dtype):
    first, second, out = (np.ones(shape, dtype) for shape in layer_config.get_shapes(pass_kind))
    function, arguments, options = layer_config.make_call(pass_kind, first, second, out=out)
    planned_bytes = convlib.explain(function, *arguments, **options).workspace_bytes
    weight_bytes = np.prod(layer_config.w_shape) * out.itemsize
    assert planned_bytes <= convlib.get_num_threads() * 2**24 + 16 * weight_bytes
    tracemalloc.start()
    function(*arguments, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes <= planned_bytes + 2**17


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("input", "filter"),
    [
        (structured.draw_mask, structured.draw_disk),
        (structured.draw_mask, structured.draw_peaked_filter),
        (structured.draw_fill_region, structured.draw_sparse_taps),
        (structured.draw_decay, structured.draw_noise),
    ],
)
@pytest.mark.parametrize(
    "layer_config",
    [
        make_layer((1, 1, 900, 900), (1, 1, 181, 181), padding=180),
        make_layer((1, 1, 400_000), (1, 1, 50_000), padding=25_000),
        make_layer((2, 3, 30_000), (4, 3, 1000)),
    ],
)
def test_fft_fallback_stays_within_the_planned_workspace(
    rng, layer_config, input, filter, dtype, pass_kind
):
    first, second = structured.draw_operands(rng, layer_config, pass_kind, dtype, input, filter)
    first.flat[1000] = np.inf if pass_kind != "weight" else 0
    out = np.empty(layer_config.get_shapes(pass_kind)[2], dtype)
    function, arguments, options = layer_config.make_call(pass_kind, first, second * 0.1, out=out)
    with use_threads(1), CPU_BACKENDS[-1].force_algorithm("fft"):
        planned_bytes = convlib.explain(function, *arguments, **options).workspace_bytes
        tracemalloc.start()
        function(*arguments, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes <= planned_bytes <= 2**24 + 64 * np.prod(layer_config.w_shape) * out.itemsize


def test_explain_does_not_run_the_call():
    out = np.full((4, 16, 62, 62), 7, "float32")
    plan = convlib.explain(convlib.conv2d, X, W, out=out, precision="strict")
    assert plan.device == "cpu"
    assert plan.algorithm in CpuBackend.algorithms
    assert f"{plan.algorithm} on cpu" in str(plan)
    assert (out == 7).all()
    assert convlib.explain(convlib.pad, X, [1]).algorithm == "gather"
    assert convlib.explain(convlib.grad.conv2d_bias, X).device == "cpu"
    with pytest.raises(convlib.ShapeError):
        convlib.explain(convlib.conv2d, X, W, stride=0)
    assert convlib.conv2d(X, W, precision="strict").max() == 144


@pytest.mark.parametrize("name", openmp.list_instruction_sets())
def test_main_reports_the_capped_instruction_set(name):
    process = run_python("-m", "convlib", CONVLIB_ISA=name)
    assert process.returncode == 0
    assert f"instruction set: {name}\n" in process.stdout
    assert "check on cpu: ok" in process.stdout


def test_unknown_instruction_set_is_rejected():
    assert "CONVLIB_ISA must be one of" in run_python("-m", "convlib", CONVLIB_ISA="sse9").stderr


def test_import_loads_no_optional_dependency():
    code = "import sys, convlib; print({'torch', 'cupy', 'dask', 'ml_dtypes'} & set(sys.modules))"
    assert capture_stdout(code) == "set()"
