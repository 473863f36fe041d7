"""Time several tilings of each row on a GPU, as data for the cost models in convlib/_cuda.

It writes one CSV line for each tiling. A time is the GPU's alone, from a CUDA graph.
"""

import argparse
import csv
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np

from convlib import _cuda
from convlib._call import requests
from convlib._common.cache import clear_cache
from convlib._common.problem import Primitive, Problem
from convlib._cuda import direct_tiling, gemm_costs, gemm_tiling
from convlib._cuda.direct_costs import estimate_image_cycles
from convlib._cuda.polyphase import get_layer, merge_axes, plan_axis

from .gpu_layers import TUNING_LAYERS
from .gpu_rows import MODES, make_convlib_call
from .rows import PASSES, Row, expand_rows, load_workloads

_CALL_COUNT = 4


def make_problem(row: Row, mode: str) -> Problem:
    layer, dtype = row.layer, np.dtype(MODES[mode].get_dtype(row.layer))
    stride, padding, dilation = map(layer.get_per_axis, ("stride", "padding", "dilation"))
    shape = layer.output if layer.transposed else layer.input
    request = requests.make_forward_request(
        shape, layer.weight, layer.rank, stride, padding, dilation, layer.groups, "zeros"
    )
    index = PASSES.index(row.pass_kind)
    primitive = Primitive(1 - index if layer.transposed and index < 2 else index)
    geometry = merge_axes(request.geometry)[0]
    if primitive is not Primitive.INPUT_GRADIENT:
        mode_code = (
            requests.make_forward_request(
                shape, layer.weight, layer.rank, stride, padding, dilation, layer.groups, layer.mode
            )
            .geometry.axes[0]
            .mode
        )
        geometry = geometry._replace(
            axes=tuple(axis._replace(mode=mode_code) for axis in geometry.axes)
        )
    layouts = [
        row.layout == "last" and each[1] > 1
        for each in (geometry.input_shape, geometry.output_shape)
    ]
    return Problem(primitive, geometry, dtype, MODES[mode].precision, *layouts, dtype.name)


def describe_tiling(tiling) -> str:
    """The choices that identify it."""
    if isinstance(tiling, gemm_tiling.GemmTiling):
        numbers = [
            *tiling.blocking.block_taps[1:],
            tiling.blocking.unfolded_taps,
            *tiling[1:3],
            *tiling.occupancy[:3],
            *tiling[4:8],
        ]
    else:
        numbers = [
            *tiling.blocking[:3],
            *tiling.blocking.block_taps[1:],
            tiling.blocking.tap_step,
            *tiling.tile,
        ]
    return " ".join(map(str, numbers))


def _select_diverse(tilings: list, get_family, count: int) -> list:
    """The best of several families, and then further tilings of the best one."""
    leaders = list({get_family(tiling): tiling for tiling in reversed(tilings)}.values())
    leaders.sort(key=tilings.index)
    others = [tiling for tiling in tilings[1:] if get_family(tiling) == get_family(tilings[0])]
    return leaders[: count - min(len(others), count // 3)] + others[: count // 3]


def list_direct_tilings(problem: Problem) -> list[direct_tiling.DirectTiling]:
    layer = get_layer(problem)
    width = plan_axis(problem.geometry.axes_3d[2], layer.is_transposed).params.source_size
    return [
        tiling
        for blocking in direct_tiling.list_blockings(layer)
        for tiling in direct_tiling.list_tilings(layer, blocking, min(width & -width, 4))
    ]


def list_candidates(row: Row, mode: str, device, count: int) -> list:
    """Tilings of both engines. One that is clearly slower gets no candidate."""
    problem = make_problem(row, mode)
    layer = get_layer(problem)
    product_count, candidates = layer.channel_count * layer.filter_count, []
    if product_count >= 16 and layer.multiply is not None:
        tilings = gemm_costs.rank_tilings(layer, device)
        candidates += _select_diverse(tilings, lambda each: (*each[:3], each.occupancy[:2]), count)
    if (product_count <= 256 and mode != "tf32") or layer.multiply is None:
        axes = problem.geometry.axes_3d
        counts = tuple(plan_axis(axis, layer.is_transposed).position_count for axis in axes)
        tilings = list_direct_tilings(problem)
        tilings.sort(key=lambda each: estimate_image_cycles(layer, each, device, counts))
        count //= 1 + bool(candidates)
        candidates += _select_diverse(tilings, lambda each: (each.blocking, each.tile.width), count)
    return candidates


def get_algorithm(tiling) -> str:
    return "dense" if isinstance(tiling, gemm_tiling.GemmTiling) else "stencil"


@contextmanager
def force_tiling(tiling) -> Iterator[None]:
    with (
        patch("convlib._cuda.choice.choose_tiling", lambda *arguments: tiling),
        patch("convlib._cuda.direct.choose_tilings", lambda *arguments: [tiling])
        if get_algorithm(tiling) == "stencil"
        else nullcontext(),
    ):
        clear_cache()
        yield


def list_rows(pattern: str) -> list[tuple[Row, str]]:
    """An input gradient of stride one is a forward pass, and is left out."""
    return [
        (row, mode)
        for row in expand_rows([*load_workloads("gpu"), *TUNING_LAYERS])
        for mode in MODES
        if (row.pass_kind != "input" or max(row.layer.get_per_axis("stride")) > 1)
        and (mode == "float32" or row.layer.dtype == "float32")
        and row.layer.family != "tiny"
        and re.search(pattern, f"{row}/{mode}")
    ]


def make_operands(row: Row, mode: str) -> list:
    import cupy

    dtype, rng = np.dtype(MODES[mode].get_dtype(row.layer)), cupy.random.default_rng(0)

    def draw(shape):
        values = rng.standard_normal((*shape, 1 + (dtype.kind == "c")), "float32")
        return (values.view("complex64") if dtype.kind == "c" else values)[..., 0].astype(dtype)

    return [
        draw(shape)
        if row.layout == "first"
        else cupy.moveaxis(draw((shape[0], *shape[2:], shape[1])), -1, 1)
        for shape in (row.layer.input, row.layer.weight, row.layer.output)
    ]


def time_call(call) -> float:
    """In microseconds, after the call has run once on the current stream."""
    import cupy

    stream, start, stop = cupy.cuda.get_current_stream(), cupy.cuda.Event(), cupy.cuda.Event()
    stream.begin_capture()
    for _ in range(_CALL_COUNT):
        call()
    graph = stream.end_capture()
    graph.launch(stream)
    start.record()
    graph.launch(stream)
    stop.record()
    stop.synchronize()
    return 1e3 * cupy.cuda.get_elapsed_time(start, stop) / _CALL_COUNT


def time_row(row: Row, mode: str, count: int) -> Iterator[tuple]:
    """Each tiling's time, and its largest difference from the first one's result."""
    device, expected = _cuda.current_device(), None
    call = make_convlib_call(row, MODES[mode], *make_operands(row, mode))
    for tiling in list_candidates(row, mode, device.properties, count):
        algorithm = get_algorithm(tiling)
        with force_tiling(tiling), patch.object(device, "forced_algorithm", algorithm):
            result = call()
            expected = result if expected is None else expected
            difference = float(abs(result - expected).max() / abs(expected).max())
            del result
            figures = f"{time_call(call):.1f}", f"{difference:.0e}"
        yield f"{row}/{mode}", algorithm, describe_tiling(tiling), *figures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_tilings", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regex on family/name/pass/layout/mode"
    )
    parser.add_argument("--count", type=int, default=6, help="of tilings for each row and engine")
    options = parser.parse_args()
    writer = csv.writer(sys.stdout)
    writer.writerow(["row", "algorithm", "tiling", "microseconds", "difference"])
    with _cuda.current_device().xp.cuda.Stream(non_blocking=True):
        for row, mode in list_rows(options.filter):
            writer.writerows(time_row(row, mode, options.count))


if __name__ == "__main__":
    main()
