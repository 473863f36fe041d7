"""Cycles for each operation. `python -m benchmarks.gpu_fit` rewrites this file."""

from .cost_model import Table

GEMM: Table = {
    "tensor": {"product": 1.1},
    "shared": {"a": 1.0, "b": 1.0, "conflict": 0.7, "fill": 1.0},
    "consumer": {
        "product": 1.0,
        "call": 130,
        "step": 10,
        "float_step": 10,
        "split_step": 35,
        "channels_first_step": 8,
        "add": 0.6,
        "slot": 50,
    },
    "producer": {
        "stage": 100,
        "copy": 0.12,
        "unfolded_copy": 0.13,
        "transposed_load": 0.12,
        "round": 900,
        "table_entry": 1.5,
    },
    "l2": {"byte": 0.028, "pixel": 0.5, "weight_byte": 0.028},
    "latency": {"stage": 1500},
    "epilogue": {"tile": 500, "byte": 0.02, "store": 0.03},
}
GEMM_WEIGHT_GRADIENT: Table = {
    "tensor": {"product": 1.1},
    "shared": {"a": 1.0, "b": 1.0, "conflict": 0.7, "fill": 1.0},
    "consumer": {
        "product": 1.0,
        "call": 130,
        "step": 16,
        "float_step": 24,
        "split_step": 35,
        "channels_first_step": 2,
        "stage": 100,
        "flush": 0.1,
    },
    "producer": {
        "stage": 500,
        "copy": 0.09,
        "unfolded_copy": 0.1,
        "transposed_load": 0.09,
        "round": 900,
        "table_entry": 1.0,
        "gradient_copy": 0.1,
        "gradient_word": 0.05,
    },
    "l2": {"byte": 0.028, "pixel": 0.5, "gradient_byte": 0.028},
    "latency": {"stage": 1500},
    "epilogue": {"tile": 2000, "store": 0.15},
}
DIRECT: Table = {
    "issue": {
        "product": 0.27,
        "access": 1.0,
        "conversion": 0.25,
        "row": 0.75,
        "occupancy": 0.6,
        "iteration": 6,
        "weight_access": 0.5,
        "gradient_iteration": 14,
        "gradient_access": 1.0,
        "thread": 18,
        "output": 0.25,
        "store": 1.5,
    },
    "fma": {"product": 1.0},
    "l1": {"load_line": 1.0, "store_line": 0.5, "weight_line": 1.0},
    "latency": {"iteration": 500, "row": 40, "access": 4},
}
