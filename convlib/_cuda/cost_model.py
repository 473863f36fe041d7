"""Cycles of one multiprocessor, from counts of a kernel's operations on each hardware unit."""

from typing import Any

# For each unit, a number for each kind of operation: its count, or its cycles.
Table = dict[str, dict[str, Any]]


def estimate_overlapped_cycles(*cycles: Any) -> Any:
    """Of work that runs concurrently: a little more than the longest, where others are close."""
    return sum([each**4 for each in cycles]) ** 0.25


def estimate_cycles(counts: Table, coefficients: Table) -> Any:
    """Counts may be arrays, as when benchmarks/gpu_fit.py fits the coefficients."""
    return estimate_overlapped_cycles(*[
        sum([count * coefficients[unit][name] for name, count in operations.items()])
        for unit, operations in counts.items()
    ])  # fmt: skip
