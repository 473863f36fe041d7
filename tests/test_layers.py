"""Fixed layers that span several tiles, or are edge cases of the geometry."""

import ml_dtypes
import pytest

from convlib._core import CpuKernel

from .checker import PASSES, check_pass, make_layer

LAYERS = {
    "dense": make_layer((3, 70, 19, 23), (83, 70, 3, 3), padding=1),
    "pointwise": make_layer((2, 300, 17, 18), (290, 300, 1, 1)),
    "pointwise strided": make_layer((2, 40, 17, 35), (50, 40, 1, 1), stride=2),
    "mostly padding": make_layer((2, 40, 9, 11), (70, 40, 3, 5), padding=(6, 8), dilation=(6, 4)),
    "padded upsampling": make_layer((1, 20, 7, 9), (70, 20, 5, 5), 2, 2, transposed=True),
    "stem": make_layer((1, 3, 61, 90), (20, 3, 7, 7), stride=2, padding=3),
    "patches": make_layer((2, 3, 32, 48), (40, 3, 16, 16), stride=16),
    "depthwise": make_layer((2, 150, 30, 35), (150, 1, 3, 3), padding=1, groups=150),
    "depthwise strided": make_layer((2, 37, 29, 70), (37, 1, 5, 5), 2, 2, groups=37),
    "depthwise multiplier": make_layer((1, 9, 20, 20), (27, 1, 3, 3), dilation=2, groups=9),
    "grouped": make_layer((2, 96, 15, 17), (96, 16, 3, 3), padding=1, groups=6),
    "large kernel": make_layer((1, 2, 40, 40), (2, 1, 19, 17), padding=9, groups=2),
    "image": make_layer((1, 1, 150, 700), (2, 1, 5, 5), padding=2, mode="reflect"),
    "column": make_layer((1, 2, 300, 1), (3, 2, 5, 1), padding=(2, 0), mode="symmetric"),
    "long filter": make_layer((2, 1, 9000), (1, 1, 301), padding=150, mode="replicate"),
    "dilated signal": make_layer((1, 20, 1500), (24, 20, 5), dilation=64, padding=128),
    "volume": make_layer((1, 5, 20, 22, 24), (18, 5, 3, 3, 3), padding=1, mode="circular"),
    "upsampling": make_layer((2, 20, 30, 34), (33, 20, 4, 4), 2, 1, transposed=True),
    "vocoder": make_layer((1, 9, 800), (21, 9, 16), 8, 4, transposed=True),
    "gaps": make_layer((1, 3, 40, 50), (5, 3, 2, 2), stride=(3, 7), transposed=True),
    "large stride": make_layer((1, 2, 210_003), (2, 2, 3), stride=70_000, transposed=True),
    "large stride and dilation in wide padding": make_layer(
        (1, 2, 5), (2, 2, 3), 9_001, 50_000, 20_011, mode="reflect"
    ),
}


@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_reference(backend, name, pass_kind, view):
    check_pass(backend, LAYERS[name], pass_kind, views=(view,) * 4, extras=("out", "bias", "relu"))


@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(
    ("algorithm", "layer_config"),
    [
        ("dense", make_layer((2, 20, 190, 201), (35, 20, 1, 1))),
        ("winograd", make_layer((1, 20, 70_001), (35, 20, 3), padding=1)),
        ("stencil", make_layer((2, 35, 32_001), (35, 1, 3), padding=1, groups=35)),
        ("channel_stencil", make_layer((2, 35, 32_001), (35, 1, 3), padding=1, groups=35)),
    ],
)
def test_layers_large_enough_to_prefetch(cpu, algorithm, layer_config, pass_kind, view):
    with cpu.force_algorithm(algorithm):
        check_pass(
            cpu, layer_config, pass_kind, views=(view,) * 4, extras=("bias", "residual", "relu")
        )


@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", ["depthwise", "depthwise strided", "large kernel"])
def test_residual_in_the_output_layout_matches_reference(backend, name, pass_kind, view):
    """For a gradient the residual is `out` itself, which a chunked reduction must not corrupt."""
    check_pass(
        backend, LAYERS[name], pass_kind, views=(view,) * 4, extras=("out", "residual", "relu")
    )


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", ["depthwise strided", "image", "gaps", "large stride"])
def test_every_algorithm_is_exact_on_integers(backend, name, pass_kind):
    for algorithm in LAYERS[name].list_algorithms(backend, pass_kind, precision="strict"):
        with backend.force_algorithm(algorithm):
            check_pass(backend, LAYERS[name], pass_kind, extras=("bias", "residual"), exact=True)


@pytest.mark.parametrize("pass_kind", PASSES)
def test_minimum_workspace_plans_are_exact(cpu, monkeypatch, pass_kind):
    class OverBudgetKernel(CpuKernel):
        excess_bytes = 1

    monkeypatch.setattr("convlib._cpu.plan.choice.CpuKernel", OverBudgetKernel)
    layer_config = make_layer(
        (2, 6, 9, 11), (4, 3, 3, 4), (1, 2), 2, (2, 1), groups=2, mode="reflect"
    )
    check_pass(
        cpu, layer_config, pass_kind, dtype="complex64", extras=("bias", "residual"), exact=True
    )


@pytest.mark.parametrize("mode", ["reflect", "circular"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "complex64"])
def test_borders_fold_across_blocks(backend, monkeypatch, dtype, mode):
    for device in ("_cpu.device.Cpu", "_cuda.Cuda"):
        monkeypatch.setattr(f"convlib.{device}.border_bytes", 512)
    layer_config = make_layer((2, 3, 21, 16), (40, 3, 5, 3), (2, 1), (3, 1), mode=mode)
    check_pass(backend, layer_config, "input", dtype=dtype, extras=("residual",), exact=True)
