"""Rewrites plans.txt, the CPU's plans for the workloads: python -m benchmarks.plan_table

A test compares the planner with that table, so a change of plan shows in review. The table is for
AVX2, which nearly every x86 processor has, and for AVX-512. Writing it needs both.
"""

from pathlib import Path
from unittest.mock import patch

import numpy as np

import convlib
from convlib._common.cache import clear_cache
from convlib._cpu.device import CPU
from convlib._cpu.runtime.openmp import list_instruction_sets

from .rows import Row, expand_rows, load_workloads

TABLE_PATH = Path(__file__).with_name("plans.txt")
INSTRUCTION_SETS = ("avx2", "avx512")


def _allocate_operand(shape: tuple[int, ...], row: Row) -> np.ndarray:
    """Planning reads no element, so the pages of this array are never touched."""
    if row.layout == "first":
        return np.empty(shape, row.layer.dtype)
    return np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), row.layer.dtype), -1, 1)


def _describe_plan(row: Row) -> str:
    layer = row.layer
    x, w, y = (_allocate_operand(shape, row) for shape in (layer.input, layer.weight, layer.output))
    if row.pass_kind == "forward":
        plan = convlib.explain(getattr(convlib, layer.op), x, w, **layer.args)
    else:
        function = getattr(convlib.grad, f"{layer.op}_{row.pass_kind}")
        operands = (x.shape, w, y) if row.pass_kind == "input" else (x, w.shape, y)
        plan = convlib.explain(function, *operands, **layer.args)
    return f"{plan.algorithm}, {plan.details.partition('], ')[2]}"


def list_plan_lines(instruction_set: str) -> list[str]:
    """Returns one line for each workload, pass and layout."""
    clear_cache()
    with patch.object(CPU, "instruction_set", instruction_set):
        rows = expand_rows(load_workloads())
        lines = [f"{instruction_set} {row}: {_describe_plan(row)}" for row in rows]
    clear_cache()
    return lines


def main() -> None:
    if missing := set(INSTRUCTION_SETS) - set(list_instruction_sets()):
        raise SystemExit(f"this processor lacks the instruction sets {sorted(missing)}")
    lines = [line for name in INSTRUCTION_SETS for line in list_plan_lines(name)]
    TABLE_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
