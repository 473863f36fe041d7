"""Fit convlib/_cuda/cost_coefficients.py to the timings that benchmarks.gpu_tilings wrote.

It needs no GPU. The loss is each time's logarithmic error, with more weight on the differences
within a row, since those decide the choice of tiling.
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from convlib._cuda import cost_coefficients, direct_costs, gemm_tiling
from convlib._cuda.choice import choose_engine
from convlib._cuda.cost_model import Table, estimate_cycles, estimate_overlapped_cycles
from convlib._cuda.device_properties import DeviceProperties
from convlib._cuda.polyphase import get_layer

from .gpu_tilings import describe_tiling, force_tiling, list_direct_tilings, list_rows, make_problem

TIMINGS_PATH = Path(__file__).with_name("gpu_tilings.csv")
# The GPU of those timings: an H100 SXM.
DEVICE, CYCLES_PER_MICROSECOND = DeviceProperties(90, 132, 232448), 1755
_KERNEL_START_CYCLES = 4000
_PRIOR_WEIGHT = 0.1  # It holds a coefficient that the timings do not determine.


class Sample(NamedTuple):
    row: str
    cycles: float  # measured
    operations: tuple[Table, Table]
    repetitions: tuple[float, float]
    dram_cycles: float
    other_cycles: float


def make_samples(row, mode: str, records: list[dict]):
    """Each with the name of its table of coefficients."""
    problem = make_problem(row, mode)
    layer, geometry = get_layer(problem), problem.geometry
    algorithms = {record["algorithm"] for record in records}
    tilings = list_direct_tilings(problem) if "stencil" in algorithms else []
    tilings += gemm_tiling.list_tilings(layer, DEVICE) if "dense" in algorithms else []
    tilings = {describe_tiling(tiling): tiling for tiling in tilings}
    element_count = np.prod(geometry.input_shape) + np.prod(geometry.output_shape)
    dram_cycles = DEVICE.estimate_dram_cycles(element_count * layer.element_bytes * layer.parts)
    for record in records:
        if record["tiling"] not in tilings:
            continue
        with force_tiling(tiling := tilings[record["tiling"]]):
            engine = choose_engine(layer, geometry, DEVICE, record["algorithm"])
        if record["algorithm"] == "dense":
            name = "GEMM_WEIGHT_GRADIENT" if layer.is_weight_gradient else "GEMM"
            operations, repetitions = (
                engine.operations,
                engine.count_repetitions(engine.slice_count),
            )
        else:
            name, operations = "DIRECT", direct_costs.count_operations(layer, tiling, DEVICE)
            counts = direct_costs.count_repetitions(layer, tiling, engine.position_counts)
            repetitions = np.multiply(counts, engine.image_count / DEVICE.multiprocessor_count)
        other_cycles = _KERNEL_START_CYCLES * (1 + bool(engine.packed_bytes))
        other_cycles += engine.estimate_reduction_cycles(engine.slice_count)
        cycles = float(record["microseconds"]) * CYCLES_PER_MICROSECOND
        yield (
            name,
            Sample(record["row"], cycles, operations, repetitions, dram_cycles, other_cycles),
        )


def fit_table(samples: list[Sample], prior: Table) -> Table:
    keys = [(unit, name) for unit, operations in prior.items() for name in operations]
    initial = np.log([prior[unit][name] for unit, name in keys])
    rows, measured, operations, repetitions, dram_cycles, other_cycles = zip(*samples, strict=True)
    row_indices = np.unique(rows, return_inverse=True)[1]

    def make_table(values) -> Table:
        table = {unit: {} for unit in prior}
        for (unit, name), value in zip(keys, values, strict=True):
            table[unit][name] = value
        return table

    parts = [
        make_table(
            np.array([each.get(unit, {}).get(name, 0) for each in part]) for unit, name in keys
        )
        for part in zip(*operations, strict=True)
    ]
    measured, repetitions, dram_cycles = map(np.array, (measured, repetitions, dram_cycles))

    def predict_cycles(logarithms):
        cycles = np.transpose(
            [estimate_cycles(part, make_table(np.exp(logarithms))) for part in parts]
        )
        return estimate_overlapped_cycles((cycles * repetitions).sum(1), dram_cycles) + other_cycles

    def compute_residuals(logarithms):
        errors = np.log(predict_cycles(logarithms) / measured)
        row_means = (np.bincount(row_indices, errors) / np.bincount(row_indices))[row_indices]
        return np.concatenate([errors - 0.6 * row_means, _PRIOR_WEIGHT * (logarithms - initial)])

    fitted = least_squares(compute_residuals, initial, loss="soft_l1", f_scale=0.15).x
    for label, logarithms in [("before", initial), ("after", fitted)]:
        predicted = predict_cycles(logarithms)
        masks = [row_indices == index for index in range(row_indices.max() + 1)]
        regrets = [measured[m][predicted[m].argmin()] / measured[m].min() for m in masks]
        print(
            f"  {label}: error {np.log(predicted / measured).std():.3f}; the chosen tiling takes "
            f"{np.exp(np.log(regrets).mean()):.3f} of the best time, at worst {max(regrets):.2f}"
        )
    return make_table(float(f"{value:.3g}") for value in np.exp(fitted))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_fit", description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path, default=TIMINGS_PATH)
    records, samples = {}, {"GEMM": [], "GEMM_WEIGHT_GRADIENT": [], "DIRECT": []}
    for record in csv.DictReader(parser.parse_args().timings.read_text().splitlines()):
        records.setdefault(record["row"], []).append(record)
    for row, mode in list_rows(""):
        for name, sample in make_samples(row, mode, records.get(f"{row}/{mode}", [])):
            samples[name].append(sample)
    text = f'"""{cost_coefficients.__doc__}"""\n\nfrom .cost_model import Table\n\n'
    for name, each in samples.items():
        print(f"{name}: {len(each)} timings")
        prior = getattr(cost_coefficients, name)
        text += f"{name}: Table = {fit_table(each, prior) if each else prior}\n"
    Path(cost_coefficients.__file__).write_text(text)
    subprocess.run([sys.executable, "-m", "ruff", "format", cost_coefficients.__file__], check=True)


if __name__ == "__main__":
    main()
