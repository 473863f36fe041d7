"""The reference implementation: slow definitions in float64 that share no code with convlib."""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

NUMPY_MODES = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def widen(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def map_padded_indices(size, pad_pair, mode):
    """For each position of the padded axis, the input index that it copies, or -1 for a zero."""
    if mode == "zeros":
        return np.pad(np.arange(size), pad_pair, constant_values=-1)
    return np.pad(np.arange(size), pad_pair, NUMPY_MODES[mode])


@dataclass(frozen=True)
class WindowConfig:
    """The spatial geometry of a convolution. Every field has one item per spatial axis."""

    sizes: tuple
    taps: tuple
    stride: tuple
    padding: tuple  # of (before, after)
    dilation: tuple
    modes: tuple

    @property
    def outputs(self):
        return tuple(
            (size + sum(pad_pair) - (taps - 1) * dilation - 1) // stride + 1
            for size, taps, stride, pad_pair, dilation in zip(
                self.sizes, self.taps, self.stride, self.padding, self.dilation, strict=True
            )
        )

    def iterate_taps(self):
        """Yield each tap's index, the outputs for which it reads no zero, and their inputs."""
        index_maps = list(map(map_padded_indices, self.sizes, self.padding, self.modes))
        outputs = self.outputs
        for tap in product(*map(range, self.taps)):
            input_indices = [
                index_maps[a][np.arange(outputs[a]) * self.stride[a] + tap[a] * self.dilation[a]]
                for a in range(len(tap))
            ]
            output_indices = [np.flatnonzero(indices >= 0) for indices in input_indices]
            valid_indices = [indices[indices >= 0] for indices in input_indices]
            yield (..., *tap), (..., *np.ix_(*output_indices)), (..., *np.ix_(*valid_indices))


def _split_groups(array, groups, axis=1):
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _flatten_positions(array):
    """Reshape `array` to (N, groups, channels, positions)."""
    return array.reshape(*array.shape[:3], prod(array.shape[3:]))


def _mix_channels(matrices, array):
    """Multiply each group's channels by its matrix. BLAS may skip zeros, and so lose a NaN."""
    if np.isfinite(matrices).all() and np.isfinite(array).all():
        return (matrices @ _flatten_positions(array)).reshape(
            *array.shape[:2], matrices.shape[1], *array.shape[3:]
        )
    return np.einsum("gkc,ngc...->ngk...", matrices, array)


def compute_forward(x, w, window, groups):
    x, w = _split_groups(widen(x), groups), _split_groups(widen(w), groups, 0)
    y = np.zeros((len(x), groups, w.shape[1], *window.outputs), np.result_type(x, w))
    for tap, outputs, input_indices in window.iterate_taps():
        y[outputs] += _mix_channels(w[tap], x[input_indices])
    return y.reshape(len(x), -1, *window.outputs)


def compute_input_gradient(y, w, window, groups):
    y, w = _split_groups(widen(y), groups), _split_groups(widen(w), groups, 0).conj()
    x = np.zeros((len(y), groups, w.shape[2], *window.sizes), np.result_type(y, w))
    for tap, outputs, input_indices in window.iterate_taps():
        products = _mix_channels(w[tap].swapaxes(1, 2), y[outputs])
        if set(window.modes) == {"zeros"}:
            x[input_indices] += products
        else:  # One tap may read an input several times.
            np.add.at(x, input_indices, products)
    return x.reshape(len(y), -1, *window.sizes)


def compute_weight_gradient(x, y, window, groups):
    x, y = _split_groups(widen(x), groups).conj(), _split_groups(widen(y), groups)
    w = np.zeros((groups, y.shape[2], x.shape[2], *window.taps), np.result_type(x, y))
    axes = "dhw"[: len(window.taps)]
    if len(y) * np.prod(window.outputs) > 10_000:  # A float64 reference would be too inaccurate.
        x = x.astype(np.result_type(x, np.longdouble))
    for tap, outputs, input_indices in window.iterate_taps():
        w[tap] = np.einsum(f"ngc{axes},ngk{axes}->gkc", x[input_indices], y[outputs])
    return w.reshape(-1, *w.shape[2:])


def im2col(x, window):
    columns = np.zeros((*x.shape[:2], *window.outputs, *window.taps), x.dtype)
    for tap, outputs, input_indices in window.iterate_taps():
        columns[tap][outputs] = x[input_indices]
    columns = columns.reshape(*x.shape[:2], np.prod(window.outputs), -1)
    return columns.transpose(0, 1, 3, 2).reshape(len(x), -1, columns.shape[2])


def col2im(columns, window):
    columns = widen(columns).reshape(len(columns), -1, np.prod(window.taps), *window.outputs)
    x = np.zeros((*columns.shape[:2], *window.sizes), columns.dtype)
    for index, (_, outputs, input_indices) in enumerate(window.iterate_taps()):
        np.add.at(x, input_indices, columns[:, :, index][outputs])
    return x
