"""Times every public function against what a user would otherwise call.

``python -m benchmarks.interfaces [regex]`` prints convlib's time and each baseline's time over it.
"""

import argparse
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from math import prod
from statistics import geometric_mean
from typing import Any

import dask.array as da
import numpy as np
import torch
from dask_image import ndfilters
from ml_dtypes import bfloat16
from scipy import ndimage
from torch.nn import functional as F  # noqa: N812

import convlib
from convlib import grad, ops

from .libraries import Call
from .timing import compute_relative_error, measure_median_seconds, wait_until_idle

# Each case is a name, convlib's call, and the baselines' calls by library.
Cases = Iterator[tuple[str, Call, dict[str, Call]]]

aten = torch.ops.aten
SHAPES = [(2, 3, 9, 11), (6, 40, 61, 47), (1, 3, 901, 1203), (32, 200, 6, 7), (5, 12, 30011)]
SHAPES += [(2, 10, 23, 45, 37)]
NUMPY_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
NUMPY_MODES |= {"circular": "wrap", "symmetric": "symmetric"}
VARIANTS = {
    "first": lambda x: x,
    "last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[..., ::-1],
    "byteswapped": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype("float64"),
    "float16": lambda x: x.astype("float16"),
    "bfloat16": lambda x: x.astype(bfloat16),
    "complex64": lambda x: x + 1j * x[..., ::-1],
    "uint8": lambda x: np.abs(40 * x).astype("uint8"),
    "uint8-last": lambda x: VARIANTS["last"](VARIANTS["uint8"](x)),
}
LAYOUTS = ("first", "last")


@cache
def get_array(shape: tuple[int, ...], variant: str = "first") -> np.ndarray:
    return VARIANTS[variant](np.random.default_rng(shape).standard_normal(shape, np.float32))


def to_tensor(x: Any) -> torch.Tensor:
    """Returns a tensor view of `x`, or a copy if PyTorch cannot represent its layout."""
    if x.dtype == bfloat16:
        return torch.from_numpy(x.view("int16")).view(torch.bfloat16)
    if min(x.strides) < 0 or not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(x)


def make_tensor_call(function: Any, *args: Any, **options: Any) -> Call:
    """Returns a PyTorch call on these arrays. Its time includes any copy that it needs."""
    arrays = [item for item in args if isinstance(item, np.ndarray)]

    def convert_arguments() -> list[Any]:
        return [to_tensor(item) if isinstance(item, np.ndarray) else item for item in args]

    if all(min(x.strides) >= 0 and x.dtype.isnative for x in arrays):
        return partial(function, *convert_arguments(), **options)
    return lambda: function(*convert_arguments(), **options)


def generate_samples(*variants: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yields every shape in both layouts, and two of the shapes in each of `variants` too."""
    for shape, variant in [*product(SHAPES, LAYOUTS), *product(SHAPES[1:3], variants)]:
        yield f"{'x'.join(map(str, shape))} {variant}", shape, variant


def generate_pad_cases() -> Cases:
    for (label, shape, variant), mode in product(generate_samples(*[*VARIANTS][2:]), NUMPY_MODES):
        if variant in LAYOUTS or mode == "reflect":
            x, pad_sizes = get_array(shape, variant), [(2, 3)] * (len(shape) - 2)
            # Only NumPy keeps Fortran order, and so need not transpose.
            baselines = {
                "numpy": partial(np.pad, x, [(0, 0), (0, 0), *pad_sizes], NUMPY_MODES[mode])
            }
            if mode != "symmetric":
                baselines["torch"] = make_tensor_call(F.pad, x, sum(pad_sizes, ()), mode)
            yield f"pad {mode} {label}", partial(convlib.pad, x, pad_sizes, mode), baselines
    x = get_array(SHAPES[0])
    yield (
        "unpad",
        partial(convlib.unpad, x, (1, 2)),
        {"torch": make_tensor_call(F.pad, x, (-2, -2, -1, -1))},
    )


def generate_pad_gradient_cases() -> Cases:
    for (label, shape, variant), mode in product(
        generate_samples("float16", "complex64"), [*NUMPY_MODES][:4]
    ):
        if variant in LAYOUTS or mode == "reflect":
            x, pad_sizes = (
                to_tensor(get_array(shape, variant)).requires_grad_(),
                [(2, 3)] * (len(shape) - 2),
            )
            y = F.pad(x, sum(pad_sizes, ()), mode)
            dy = get_array(tuple(y.shape), variant)
            baseline = partial(torch.autograd.grad, y, x, to_tensor(dy), retain_graph=True)
            yield (
                f"grad.pad {mode} {label}",
                partial(grad.pad, dy, pad_sizes, mode),
                {"torch": baseline},
            )


def numpy_im2col(x: np.ndarray, taps: int, stride: int, pad_size: int, mode: str) -> np.ndarray:
    axes = range(2, x.ndim)
    x = (
        np.pad(x, [(0, 0)] * 2 + [(pad_size, pad_size)] * len(axes), NUMPY_MODES[mode])
        if pad_size
        else x
    )
    view = np.lib.stride_tricks.sliding_window_view(x, [taps] * len(axes), axes)
    view = view[np.s_[:, :] + np.s_[::stride,] * len(axes)]
    return np.moveaxis(view, axes, range(-len(axes), 0)).copy()


def generate_im2col_cases() -> Cases:
    windows = [(3, 1, 1, "zeros"), (3, 1, 1, "reflect"), (5, 2, 2, "zeros"), (4, 4, 0, "zeros")]
    for (label, shape, variant), window in [
        *product(generate_samples("float16", "float64", "uint8-last"), windows),
        (("patches", (8, 3, 224, 224), "first"), (16, 16, 0, "zeros")),
        (("frames", (1, 1, 480_000), "first"), (1024, 256, 0, "zeros")),
        (("template", (1, 1, 40, 40), "first"), (31, 1, 0, "zeros")),
    ]:
        x, (taps, stride, pad_size, mode) = get_array(shape, variant), window
        name, options = f"k{taps} s{stride} {mode} {label}", (taps, stride, pad_size)
        baselines = {"numpy": partial(numpy_im2col, x, *options, mode.replace("zeros", "constant"))}
        has_torch = len(shape) == 4 and mode == "zeros" and x.dtype != np.uint8
        if has_torch:
            baselines["torch"] = make_tensor_call(F.unfold, x, taps, 1, pad_size, stride)
        yield f"im2col {name}", partial(convlib.im2col, x, *options, padding_mode=mode), baselines
        if has_torch:
            y = get_array(convlib.im2col(x, *options).shape, variant)
            baseline = make_tensor_call(F.fold, y, shape[2:], taps, 1, pad_size, stride)
            yield (
                f"col2im {name}",
                partial(convlib.col2im, y, shape[2:], *options),
                {"torch": baseline},
            )


def generate_bias_gradient_cases() -> Cases:
    for label, shape, variant in generate_samples("float64", "float16", "complex64", "strided"):
        y, axes = get_array(shape, variant), (0, *range(2, len(shape)))
        convlib_call = partial(getattr(grad, f"conv{len(shape) - 2}d_bias"), y)
        accumulator_dtype = np.promote_types(y.dtype, "float32")
        yield f"bias {label}", convlib_call, {
            "numpy": partial(y.sum, axes, accumulator_dtype),
            "torch": make_tensor_call(torch.sum, y, axes)
        }  # fmt: skip


def generate_convolution_cases() -> Cases:
    for shape, variant in product(SHAPES[:2], [*VARIANTS][2:-1]):
        x, size = get_array(shape, variant), (shape[1] + 4, shape[1], 3, 3)
        w = get_array(size, variant if x.dtype.kind != "u" and x.dtype.isnative else "first")
        baseline = make_tensor_call(lambda x, w: F.conv2d(x.to(w.dtype), w), x, w)
        yield f"conv2d {shape[1]} {variant}", partial(convlib.conv2d, x, w), {"torch": baseline}
    for shape in SHAPES[:2]:
        x, w = get_array(shape), get_array((shape[1] + 4, shape[1], 3, 3))
        y, name = convlib.conv2d(x, w), f"conv2d {shape[1]}"
        baseline = make_tensor_call(F.conv2d, x, w)
        yield f"{name} out", partial(convlib.conv2d, x, w, out=y.copy()), {"torch": baseline}
        yield f"{name} tensors", make_tensor_call(convlib.torch.conv2d, x, w), {"torch": baseline}
        yield f"{name} list", partial(convlib.conv2d, x, (rows := w.tolist())), {
            "torch": make_tensor_call(lambda x, rows: F.conv2d(x, torch.tensor(rows)), x, rows)
        }  # fmt: skip
        convlib_call = partial(grad.conv2d_weight, x, w.shape, y, out=0 * w, accumulate=True)
        baseline = make_tensor_call(
            lambda dw, x, y: dw.add_(torch.nn.grad.conv2d_weight(x, dw.shape, y)), 0 * w, x, y
        )
        yield f"{name} accumulate", convlib_call, {"torch": baseline}
    for time, batch, channels in [(11, 2, 4), (173, 12, 200)]:
        operands = (
            get_array((time, batch, channels)),
            get_array((5, channels, 72)),
            get_array((72,)),
            2,
        )
        name, baselines = f"conv_tbc {channels}", {"torch": make_tensor_call(F.conv_tbc, *operands)}
        yield name, partial(convlib.conv_tbc, *operands), baselines
        yield f"{name} tensors", make_tensor_call(convlib.torch.conv_tbc, *operands), baselines


def run_training_step(layer: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor) -> Any:
    return torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def generate_layer_cases() -> Cases:
    for kind, shape in [
        *product(["Conv2d", "ConvTranspose2d"], [SHAPES[0], SHAPES[1], (2, 384, 9, 9)]),
        ("Conv1d", (3, 20, 700)),
        ("Conv3d", SHAPES[5]),
    ]:
        name, sizes, x = f"{kind} {shape[1]}", (shape[1], shape[1] + 4, 3, 2), get_array(shape)
        build, build_baseline = (
            partial(getattr(nn, kind), *sizes) for nn in (convlib.nn, torch.nn)
        )
        layer, module, converted = (
            build(),
            build_baseline(),
            convlib.torch.convert(build_baseline()),
        )
        state = {key: value.clone() for key, value in module.state_dict().items()}
        layer.load_state_dict(state)
        converted.load_state_dict(state)
        dy, leaf = get_array(layer(x).shape), to_tensor(x).requires_grad_()
        baselines = {"torch": partial(run_training_step, module, leaf, to_tensor(dy))}
        yield f"nn step {name}", lambda f=layer, x=x, dy=dy: (f(x), f.backward(x, dy))[1], baselines
        yield (
            f"torch step {name}",
            partial(run_training_step, converted, leaf, to_tensor(dy)),
            baselines,
        )
        baselines = {"torch": make_tensor_call(torch.no_grad()(module), x)}
        yield f"nn forward {name}", partial(layer, x), baselines
        yield f"torch forward {name}", make_tensor_call(torch.no_grad()(converted), x), baselines
        if kind == "Conv2d":
            yield f"nn build {name}", build, {"torch": build_baseline}
            baselines = {"torch": partial(module.load_state_dict, state)}
            yield f"nn load {name}", partial(layer.load_state_dict, state), baselines


def generate_helper_cases() -> Cases:
    """PyTorch's baseline for a shape function is a convolution of meta tensors."""
    x, w = get_array(SHAPES[1]), get_array((40, 40, 3, 3))
    meta = to_tensor(x).to("meta"), to_tensor(w).to("meta")
    baselines = {"torch": lambda: F.conv2d(*meta).shape}
    yield "conv_out_shape", partial(convlib.conv_out_shape, x.shape, w.shape), baselines
    baselines = {"torch": lambda: F.conv_transpose2d(*meta).shape}
    yield (
        "conv_transpose_out_shape",
        partial(convlib.conv_transpose_out_shape, x.shape, w.shape),
        baselines,
    )
    yield "check_conv_args", partial(convlib.check_conv_args, x.shape, w.shape), {}
    yield "check_groups_args", partial(convlib.check_groups_args, x.shape, w.shape, 2), {}
    yield "explain", partial(convlib.explain, convlib.conv2d, x, w), {}


def make_ops_baselines(xp: Any, x: Any, y: Any, w: Any) -> dict[str, Call]:
    """Returns `convlib.ops` and its gradients, written directly in NumPy or PyTorch."""

    def quantize(operand: Any) -> Any:
        return xp.floor(operand).clip(-128, 127)

    return {
        "ops.converting_relu": lambda: xp.floor(quantize(x) / 4).clip(0, 31),
        "ops.add": lambda: (quantize(x) + quantize(y)).clip(-128, 127),
        "ops.matmul": lambda: 0.5 * (x @ w),
        "ops.argmax": lambda: quantize(x).argmax(-1),
        "grad.converting_relu": lambda: y * (x > 0) / 4,
        "grad.add": lambda: (y * 1, y.sum((0, 1))),
        "grad.matmul": lambda: (
            0.5 * (y @ w.T), 0.5 * (x.reshape(-1, len(w)).T @ y.reshape(-1, len(w)))
        ),
    }  # fmt: skip


def generate_ops_cases() -> Cases:
    for shape in [(3, 5, 10), (300, 50, 130)]:
        x, w = 50 * get_array(shape), get_array(shape[-1:] * 2)
        y = x[::-1].copy()
        convlib_call = [
            partial(ops.converting_relu, x),
            partial(ops.add, x, y),
            partial(ops.matmul, x, w, 0.5),
            partial(ops.argmax, x, -1),
            partial(grad.converting_relu, x, y),
            partial(grad.add, shape, shape[-1:], y),
            partial(grad.matmul, x, w, y, 0.5),
        ]
        by_numpy, by_torch = (
            make_ops_baselines(np, x, y, w),
            make_ops_baselines(torch, *map(to_tensor, (x, y, w))),
        )
        for call, name in zip(convlib_call, by_numpy, strict=True):
            yield f"{name} {prod(shape)}", call, {"numpy": by_numpy[name], "torch": by_torch[name]}


def make_compute_call(function: Any, *args: Any, **options: Any) -> Call:
    return lambda: function(*args, **options).compute()


def generate_dask_cases() -> Cases:
    """Each case builds a graph and computes it with Dask's threaded scheduler."""
    for size, chunk in [(90, 40), (1900, 500), (1900, 130)]:
        name, kernel = f"{size} in {chunk}", get_array((5, 5))
        image = da.from_array(get_array((size, size)), chunk).persist()
        x, w = image[None, None], kernel[None, None]
        options = {"padding": 2, "padding_mode": "symmetric"}
        yield f"dask conv2d {name}", make_compute_call(convlib.conv2d, x, w, **options), {
            "dask-image": make_compute_call(ndfilters.correlate, image, kernel),
            "map_overlap": make_compute_call(
                image.map_overlap, partial(ndimage.correlate, weights=kernel), 2, "reflect"
            ),
        }  # fmt: skip
        baselines = {
            "dask-image": make_compute_call(ndfilters.convolve, image, kernel, mode="constant")
        }
        yield (
            f"dask conv2d_input {name}",
            make_compute_call(grad.conv2d_input, x.shape, w, x, 1, 2),
            baselines,
        )
        yield (
            f"dask conv2d_weight {name}",
            make_compute_call(grad.conv2d_weight, x, w.shape, x, 1, 2),
            {},
        )
        yield (
            f"dask bias {name}",
            make_compute_call(grad.conv2d_bias, x),
            {"dask": make_compute_call(image.sum)},
        )
        for mode in ("constant", "symmetric"):
            baselines = {"dask": make_compute_call(da.pad, image, 3, mode)}
            yield (
                f"dask pad {mode} {name}",
                make_compute_call(convlib.pad, image, (3, 3), mode),
                baselines,
            )
        yield f"dask grad.pad {name}", make_compute_call(grad.pad, image, (3, 3), "reflect"), {}


def flatten_result(result: Any) -> np.ndarray:
    if isinstance(result, tuple):
        return np.concatenate([flatten_result(part) for part in result])
    if isinstance(result, torch.Tensor):
        result = result.detach().to(torch.complex128).numpy()
    return np.asarray(result, np.complex128).ravel()


def check_result(name: str, convlib_call: Call, baselines: dict[str, Call]) -> None:
    result = convlib_call()
    if not baselines or not isinstance(result, (np.ndarray, torch.Tensor, tuple)):
        return
    is_half = re.search("float16", name)
    for baseline, call in baselines.items():
        error = compute_relative_error(flatten_result(call()), flatten_result(result))
        if not error <= (1e-2 if is_half else 1e-4):
            raise AssertionError(f"{name}: {baseline} differs from convlib by {error:.1e}")


def time_call(call: Call) -> float:
    wait_until_idle()
    return measure_median_seconds(call, 0.012)


SECTIONS = {
    "pads": generate_pad_cases,
    "pad_gradients": generate_pad_gradient_cases,
    "columns": generate_im2col_cases,
    "bias_gradients": generate_bias_gradient_cases,
    "convolutions": generate_convolution_cases,
    "layers": generate_layer_cases,
    "helpers": generate_helper_cases,
    "companions": generate_ops_cases,
    "lazy": generate_dask_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help="which rows to time")
    pattern = parser.parse_args().regex
    for section, generate_cases in SECTIONS.items():
        ratios = []
        for name, convlib_call, baselines in generate_cases():
            if re.search(pattern, name):
                check_result(name, convlib_call, baselines)
                repetitions = [
                    [time_call(call) for call in (convlib_call, *baselines.values())]
                    for _ in range(2)
                ]
                convlib_seconds, *baseline_seconds = np.min(repetitions, 0)
                ratio_texts = [
                    f"{library} {duration / convlib_seconds:5.2f}"
                    for library, duration in zip(baselines, baseline_seconds, strict=True)
                ]
                print(
                    f"{name:48}{convlib_seconds * 1e6:9.1f} µs  ",
                    "  ".join(ratio_texts),
                    flush=True,
                )
                ratios += [min(baseline_seconds) / convlib_seconds] if baseline_seconds else []
        if ratios:
            mean = geometric_mean(ratios)
            print(f"{section}: {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}\n")


if __name__ == "__main__":
    main()
