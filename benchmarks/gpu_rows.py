"""The GPU benchmark's modes and rows."""

import re
from functools import partial
from typing import Any, NamedTuple

import convlib

from .gpu_layers import HELD_OUT_LAYERS
from .libraries import Call
from .rows import Layer, Row, expand_rows, load_workloads


class Mode(NamedTuple):
    dtype: str  # of the float32 layers
    precision: str
    tolerance: float  # relative L2; wide enough for cuDNN's own error over 30 million terms

    def get_dtype(self, layer: Layer) -> str:
        return self.dtype if layer.dtype == "float32" else layer.dtype


MODES = {
    "float32": Mode("float32", "auto", 1e-3),
    "tf32": Mode("float32", "tf32", 1e-2),
    "float16": Mode("float16", "auto", 3e-2),
}


def list_rows(mode: str, pattern: str, is_held_out: bool = False) -> list[Row]:
    """Layers in other dtypes than float32 have only the first mode."""
    layers = HELD_OUT_LAYERS if is_held_out else load_workloads("gpu")
    layers = [layer for layer in layers if mode == "float32" or layer.dtype == "float32"]
    return [row for row in expand_rows(layers) if re.search(pattern, str(row))]


def make_convlib_call(row: Row, mode: Mode, x: Any, w: Any, y: Any) -> Call:
    name, operands = {
        "forward": (row.layer.op, (x, w)),
        "input": (f"{row.layer.op}_input", (x.shape, w, y)),
        "weight": (f"{row.layer.op}_weight", (x, w.shape, y)),
    }[row.pass_kind]
    function = getattr(convlib if row.pass_kind == "forward" else convlib.grad, name)
    return partial(function, *operands, **row.layer.args, precision=mode.precision)
