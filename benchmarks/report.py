"""Tables of results. Every summary is a geometric mean of rows' ratios."""

from collections.abc import Sequence
from statistics import geometric_mean

from .rows import LAYOUTS, PASSES
from .timing import Result


def format_row(result: Result, is_described: bool = False) -> str:
    convlib_us = result.seconds["convlib"] * 1e6
    baseline_us = result.seconds[result.best_baseline] * 1e6
    return (
        f"{result.row!s:50} {convlib_us:9.1f} us  {result.best_baseline:>11} {baseline_us:9.1f} us"
        f" {result.ratio:6.2f}x"
    ) + f"  {result.row.layer.description}" * is_described


def group_results(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Returns the results by group: first the aggregate groups, and then each family."""
    groups = {
        "everyday": [result for result in results if result.row.layer.is_everyday],
        "all rows": list(results),
        "ordinary layers": [
            result for result in results if result.row.layer.family not in ("filter", "tiny")
        ],
    }
    for result in results:
        groups.setdefault(result.row.layer.family, []).append(result)
    return groups


def format_mean_ratio(results: Sequence[Result]) -> str:
    return f"{geometric_mean(result.ratio for result in results):.2f}" if results else "-"


def _select_by_pass_or_layout(results: Sequence[Result], kind: str) -> list[Result]:
    return [result for result in results if kind in (result.row.pass_kind, result.row.layout)]


def _format_headline(results: Sequence[Result]) -> str:
    everyday = group_results(results)["everyday"]
    forward = format_mean_ratio(_select_by_pass_or_layout(everyday, "forward"))
    slow_counts = [sum(result.ratio < ratio for result in results) for ratio in (0.9, 0.8, 0.6)]
    return (
        f"Everyday families: {format_mean_ratio(everyday)}, and {forward} in the forward pass. "
        f"All rows: {format_mean_ratio(results)}.\n"
        f"Of {len(results)} rows, {slow_counts[0]} are under 0.9, {slow_counts[1]} under 0.8 "
        f"and {slow_counts[2]} under 0.6."
    )


def format_summary(results: Sequence[Result], worst_count: int = 12) -> str:
    """Returns the headline, a Markdown table by family, pass and layout, and the worst rows."""
    slowest = sorted(results, key=lambda result: result.ratio)[:worst_count]
    titles = ("family", "forward", "input grad", "weight grad", "ch. first", "ch. last", "all")
    table = [titles, ("---",) + ("---:",) * 6]
    for name, members in group_results(results).items():
        parts = [_select_by_pass_or_layout(members, kind) for kind in PASSES + LAYOUTS]
        table.append((name, *map(format_mean_ratio, [*parts, members])))
    lines = [_format_headline(results), ""]
    lines += [
        f"| {name:15} | " + " | ".join(f"{entry:>11}" for entry in entries) + " |"
        for name, *entries in table
    ]
    lines += [
        "",
        "Worst rows:",
        *[format_row(result, True) for result in slowest],
    ]
    return "\n".join(lines)
