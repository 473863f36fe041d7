"""Python's access to the definitions in boundary.h and activation.h."""

cdef extern from "_common/boundary.h":
    enum:
        MODE_ZEROS, MODE_REFLECT, MODE_REPLICATE, MODE_CIRCULAR, MODE_SYMMETRIC, MODE_CONSTANT
    ctypedef struct IndexRun:
        long long index, direction, length
    IndexRun map_boundary_run(long long coordinate, long long size, int mode)

cdef extern from "_common/activation.h":
    enum:
        ACTIVATION_NONE, ACTIVATION_LEAKY_RELU, ACTIVATION_HARDSWISH, ACTIVATION_SIGMOID
        ACTIVATION_TANH, ACTIVATION_SILU, ACTIVATION_GELU

MODES = {
    "zeros": MODE_ZEROS, "reflect": MODE_REFLECT, "replicate": MODE_REPLICATE,
    "circular": MODE_CIRCULAR, "symmetric": MODE_SYMMETRIC, "constant": MODE_CONSTANT,
}
ACTIVATION_KINDS = {
    None: ACTIVATION_NONE, "leaky_relu": ACTIVATION_LEAKY_RELU, "hardswish": ACTIVATION_HARDSWISH,
    "sigmoid": ACTIVATION_SIGMOID, "tanh": ACTIVATION_TANH, "silu": ACTIVATION_SILU,
    "gelu": ACTIVATION_GELU,
}


def list_boundary_runs(long long start, long long stop, long long size, int mode):
    """The (index, direction, length) of each `IndexRun` in the coordinates `start` to `stop`."""
    cdef IndexRun run
    runs = []
    while start < stop:
        run = map_boundary_run(start, size, mode)
        runs.append((run.index, run.direction, min(run.length, stop - start)))
        start += min(run.length, stop - start)
    return runs
