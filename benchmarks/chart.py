"""Draws the results: a dot for each row, and a bar at each family's geometric mean."""

from collections.abc import Sequence
from statistics import geometric_mean

from matplotlib.figure import Figure

from .report import group_results
from .rows import PASSES
from .timing import Result

_LABELS = ("forward", "input gradient", "weight gradient")


def draw_chart(results: Sequence[Result], path: str) -> None:
    groups = {name: members for name, members in group_results(results).items() if members}
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for index, (pass_kind, label) in enumerate(zip(PASSES, _LABELS, strict=True)):
        dots = [
            (result.ratio, group_index + (index - 1) / 5)
            for group_index, members in enumerate(groups.values())
            for result in members
            if result.row.pass_kind == pass_kind
        ]
        axes.plot([x for x, _ in dots], [y for _, y in dots], ".", alpha=0.6, label=label)
    means = [geometric_mean(result.ratio for result in members) for members in groups.values()]
    axes.plot(means, range(len(groups)), "k|", markersize=18, mew=2, label="geometric mean")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("the fastest baseline's time over convlib's")
    names = [f"{name}  {mean:.1f}x" for name, mean in zip(groups, means, strict=True)]
    axes.set_yticks(range(len(groups)), names)
    axes.invert_yaxis()
    axes.legend(loc="upper right", markerscale=0.8)
    figure.savefig(path, dpi=100)
