"""The calls that compute-sanitizer checks: every kernel, with each array in its own allocation."""

from itertools import product

from ..backends import REAL_GPU
from ..checker import PASSES, check_pass, make_layer
from .calls import make_calls

LAYOUTS = ["contiguous", "channels_last"]
LAYERS = [
    make_layer((2, 24, 13, 20), (40, 24, 3, 3), padding=1),
    make_layer((2, 6, 11, 14), (9, 2, 5, 2), (2, 3), 2, 1, 3, "reflect"),
]
LONG = make_layer((2, 2, 700), (2, 2, 70), 2, 9)
DTYPES = {"dense": ["float32", "float16"], "stencil": ["float32", "float64"], "plain": ["float32"]}


def run_every_kernel(backend):
    for call in make_calls(backend):
        backend.get(call())
    for algorithm, dtypes in DTYPES.items():
        with backend.force_algorithm(algorithm):
            for layer_config, view, dtype, pass_kind in product(LAYERS, LAYOUTS, dtypes, PASSES):
                check_pass(backend, layer_config, pass_kind, dtype=dtype, views=(view,) * 4)
    for dtype, pass_kind in product(["float32", "float64"], PASSES):
        with backend.force_algorithm("fft"):
            check_pass(backend, LONG, pass_kind, dtype=dtype)


if __name__ == "__main__":
    # With the memory pool, a read past an array would stay inside the pool's block.
    REAL_GPU.cupy.cuda.set_allocator(None)
    run_every_kernel(REAL_GPU)
