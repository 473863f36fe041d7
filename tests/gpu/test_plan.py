"""The plan's limits, on layers of real size. The kernels do not run."""

from collections import Counter
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.rows import load_workloads

from ..checker import PASSES, LayerConfig, make_layer
from ..reference import WindowConfig
from .host_cupy import A100, H100, T4
from .recording import Recorder


def _make_layer_config(workload):
    stride, padding, dilation = map(workload.get_per_axis, ("stride", "padding", "dilation"))
    shape = workload.output if workload.transposed else workload.input
    return make_layer(
        shape, workload.weight, stride, padding, dilation, workload.groups, workload.mode,
        transposed=workload.transposed,
    )  # fmt: skip


WORKLOADS = {workload.name: _make_layer_config(workload) for workload in load_workloads("gpu")}


def get_workspace_limit(layer_config, dtype):
    return (256 << 20) + 16 * prod(layer_config.w_shape) * np.dtype(dtype).itemsize


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_layer_has_at_most_four_tile_variants_over_all_sizes(name, pass_kind):
    backend = Recorder(H100)
    layer_config = WORKLOADS[name]
    min_sizes = [
        (taps - 1) * dilation + 1
        for taps, dilation in zip(
            layer_config.window.taps, layer_config.window.dilation, strict=True
        )
    ]
    with backend.activate():
        for batch, extra_size in [
            (1, 0),
            (1, 3),
            (7, 12),
            (2, 45),
            (33, 30),
            (600, 5),
            (2 if len(min_sizes) == 3 else 8, 123),
        ]:
            window = replace(
                layer_config.window, sizes=tuple(size + extra_size for size in min_sizes)
            )
            if pass_kind == "input":  # Other modes plan their border as a separate layer.
                window = replace(window, modes=("zeros",) * len(min_sizes))
            backend.launch_pass(
                replace(layer_config, batch=batch, window=window), pass_kind, "float32"
            )
    counts = Counter(
        variant.name for variant in {launch.encode()[0] for launch in backend.launches}
    )
    main_counts = [count for name, count in counts.items() if name.startswith(("gemm", "direct"))]
    assert 1 <= sum(main_counts) <= 4
    assert all(count == 1 for name, count in counts.items() if name.startswith(("fft", "pack")))


@pytest.mark.parametrize(
    "properties", [T4, A100, H100], ids=lambda properties: f"sm_{properties.capability}"
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_workload_fits_the_shared_memory_and_workspace_limits(properties, dtype):
    backend = Recorder(properties)
    with backend.activate():
        for layer_config in WORKLOADS.values():
            for pass_kind in PASSES:
                plan = backend.launch_pass(
                    layer_config, pass_kind, dtype, is_channels_last=pass_kind != "input"
                )
                assert plan.workspace_bytes <= get_workspace_limit(layer_config, dtype)
    assert max(launch.shared_bytes for launch in backend.launches) <= properties.shared_bytes


@st.composite
def outsized_layers(draw):
    axes = []
    for _ in range(draw(st.integers(1, 3))):
        taps = draw(st.sampled_from([1, 2, 3, 5, 11, 33]))
        stride, dilation = (draw(st.sampled_from([1, 1, 2, 3, 7, 32, 1000])) for _ in range(2))
        size = draw(st.sampled_from([1, 2, 9, 60]))
        pad_size = ((taps - 1) * dilation + 1) // 2
        axes.append((size, taps, stride, (pad_size, pad_size), dilation, "zeros"))
    channels = st.sampled_from([1, 3, 8, 70])
    groups = draw(st.sampled_from([1, 2, 40]))
    return LayerConfig(
        2, groups, draw(channels), draw(channels), WindowConfig(*zip(*axes, strict=True))
    )


@given(
    outsized_layers().filter(
        lambda layer_config: max(map(prod, layer_config.get_shapes("forward"))) < 2**27
    ),
    st.sampled_from([T4, H100]),
    st.sampled_from(PASSES),
    st.sampled_from(["float16", "float32", "float64"]),
    st.sampled_from([None, "dense", "stencil"]),
    st.booleans(),
)
def test_any_geometry_has_a_plan_within_the_limits(
    layer_config, properties, pass_kind, dtype, algorithm, is_channels_last
):
    backend = Recorder(properties)
    with backend.activate():
        assume(algorithm in (None, *layer_config.list_algorithms(backend, pass_kind, dtype)))
    with backend.activate(), backend.force_algorithm(algorithm):
        plan = backend.launch_pass(layer_config, pass_kind, dtype, is_channels_last)
    assert plan.workspace_bytes <= get_workspace_limit(layer_config, dtype)
    assert max(launch.shared_bytes for launch in backend.launches) <= properties.shared_bytes


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("resnet-56", "dense"), ("mobilenet-3x3", "stencil"), ("fir-513", "stencil")],
)
@pytest.mark.parametrize("pass_kind", PASSES)
def test_the_engine_follows_the_channels_in_a_group(name, algorithm, pass_kind):
    backend = Recorder(H100)
    with backend.activate():
        plan = backend.launch_pass(WORKLOADS[name], pass_kind, "float32")
    assert (plan.device, plan.algorithm) == ("cuda", algorithm)
