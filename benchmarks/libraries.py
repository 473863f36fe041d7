"""Each library's fastest public call for a row.

An adapter accepts a row and a thread count, and returns the call to time, or None if the library
does not support the row. Each imports its own library, since each runs in a separate process.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .rows import Layer, Row

Call = Callable[[], Any]


def make_cpu_call(row: Row, threads: int | None = None) -> Call:
    import convlib

    # Setting a thread count disables convlib's adaptive count.
    if threads not in (None, convlib.get_num_threads()):
        convlib.set_num_threads(threads)
    layer, (x, w, y) = row.layer, row.operands()
    w = convlib.pack(w) if row.is_packed else w
    if row.pass_kind == "forward":
        return partial(getattr(convlib, layer.op), x, w, **layer.args)
    operands = (x.shape, w, y) if row.pass_kind == "input" else (x, w.shape, y)
    return partial(getattr(convlib.grad, f"{layer.op}_{row.pass_kind}"), *operands, **layer.args)


def make_torch_call(row: Row, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    dtype = getattr(torch, row.layer.dtype)
    # PyTorch accepts bfloat16 from NumPy only as raw bits.
    bits = [array.view(np.int16) if array.itemsize == 2 else array for array in row.operands()]
    return make_torch_pass(row, *[torch.from_numpy(array).view(dtype) for array in bits])


def make_torch_pass(row: Row, x: Any, w: Any, y: Any) -> Call:
    import torch
    from torch.nn import functional

    layer = row.layer
    stride, padding, dilation = map(layer.get_per_axis, ("stride", "padding", "dilation"))
    convolve = partial(
        getattr(functional, layer.op), stride=stride, dilation=dilation, groups=layer.groups
    )
    forward = partial(convolve, x, w, padding=padding)
    if layer.mode != "zeros":
        pad_sizes = [pad_size for pad_size in reversed(padding) for _ in range(2)]

        def forward() -> Any:
            return convolve(functional.pad(x, pad_sizes, layer.mode), w)

    if row.pass_kind == "forward":
        return forward
    if layer.mode != "zeros" or x.is_complex():
        leaf = (x if row.pass_kind == "input" else w).requires_grad_()
        result = forward()
        return lambda: torch.autograd.grad(result, leaf, y, retain_graph=True)[0]
    index = int(row.pass_kind == "weight")
    arguments = (y, x, w, None, stride, padding, dilation, layer.transposed, [0] * layer.rank)
    output_mask = [index == 0, index == 1, False]
    backward = torch.ops.aten.convolution_backward.default
    return lambda: backward(*arguments, layer.groups, output_mask)[index]


def _is_inference(row: Row) -> bool:
    return (row.pass_kind, row.layout, row.layer.dtype) == ("forward", "first", "float32")


def _make_onnx_model(layer: Layer, w: np.ndarray) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    padding = layer.get_per_axis("padding")
    nodes, constants = [], [numpy_helper.from_array(w, "w")]
    if layer.mode != "zeros":
        mode = {"replicate": "edge", "circular": "wrap"}.get(layer.mode, layer.mode)
        nodes.append(helper.make_node("Pad", ["x", "widths"], ["padded"], mode=mode))
        constants.append(numpy_helper.from_array(np.array([0, 0, *padding] * 2), "widths"))
        padding = [0] * layer.rank
    nodes.append(
        helper.make_node(
            "ConvTranspose" if layer.transposed else "Conv",
            ["padded" if nodes else "x", "w"],
            ["y"],
            strides=layer.get_per_axis("stride"),
            dilations=layer.get_per_axis("dilation"),
            pads=padding * 2,
            group=layer.groups,
        )
    )
    value_infos = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", layer.input), ("y", layer.output))
    ]
    graph = helper.make_graph(nodes, layer.name, *value_infos, constants)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return model.SerializeToString()


def make_onnxruntime_call(row: Row, threads: int) -> Call | None:
    if not _is_inference(row):
        return None
    import onnxruntime

    x, w, _ = row.operands()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_make_onnx_model(row.layer, w), options)
    return lambda: session.run(None, {"x": x})[0]


def import_openvino() -> ModuleType:
    """Imports OpenVINO without its model converter, which sends telemetry on every import."""
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    return openvino


def make_openvino_call(row: Row, threads: int) -> Call | None:
    if not _is_inference(row) or row.layer.mode == "circular":  # OpenVINO has no circular padding.
        return None
    core, (x, w, _) = import_openvino().Core(), row.operands()
    # OpenVINO defaults to bfloat16 on processors that support it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    model = core.compile_model(core.read_model(_make_onnx_model(row.layer, w)), "CPU", settings)
    request = model.create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _format_ncnn_params(layer: Layer) -> str:
    """Returns an ncnn param file. Keys for a parameter's width, height and depth are 10 apart."""
    padding = layer.get_per_axis("padding")
    lines = ["Input x 0 1 x"]
    if layer.mode != "zeros":
        (height, width), kind = padding, {"replicate": 1, "reflect": 2}[layer.mode]
        lines.append(f"Padding pad 1 1 x padded 0={height} 1={height} 2={width} 3={width} 4={kind}")
        padding = [0, 0]
    fields = {0: layer.filters, 6: int(np.prod(layer.weight)), 7: layer.groups}
    columns = (
        layer.weight[2:],
        layer.get_per_axis("dilation"),
        layer.get_per_axis("stride"),
        padding,
    )
    for number, values in enumerate(columns, 1):
        fields |= {number + 10 * axis: value for axis, value in enumerate(reversed(values))}
    kind = "Deconvolution" if layer.transposed else "Convolution"
    kind += "DepthWise" * (layer.groups > 1) + {1: "1D", 2: "", 3: "3D"}[layer.rank]
    settings = " ".join(f"{number}={value}" for number, value in fields.items())
    lines.append(f"{kind} conv 1 1 {'padded' if len(lines) > 1 else 'x'} y {settings}")
    return "\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""])


def make_ncnn_call(row: Row, threads: int) -> Call | None:
    layer = row.layer
    has_mode = layer.mode == "zeros" or (layer.rank == 2 and layer.mode in ("reflect", "replicate"))
    if not (_is_inference(row) and has_mode):
        return None
    import ncnn

    x, w, _ = row.operands()
    if layer.transposed:
        w = w.reshape(layer.groups, -1, *w.shape[1:]).swapaxes(1, 2)
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in (
        "vulkan_compute",
        "bf16_storage",
        "fp16_packed",
        "fp16_storage",
        "fp16_arithmetic",
    ):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "param").write_text(_format_ncnn_params(layer))
        Path(directory, "bin").write_bytes(bytes(4) + w.tobytes())
        net.load_param(f"{directory}/param")
        net.load_model(f"{directory}/bin")
    images = [ncnn.Mat(image).clone() for image in x]

    def call() -> list[Any]:
        results = []
        for image in images:
            with net.create_extractor() as extractor:
                extractor.input("x", image)
                results.append(extractor.extract("y")[1])
        return results

    return call


def _convert_to_correlations(
    row: Row,
) -> tuple[np.ndarray, np.ndarray, list[int], tuple[int, ...]] | None:
    """Returns a one-channel row as correlations: their images, kernels, anchors and output size."""
    layer = row.layer
    strides_and_dilations = layer.get_per_axis("stride") + layer.get_per_axis("dilation")
    if layer.transposed or layer.weight[:2] != (1, 1) or max(strides_and_dilations) > 1:
        return None
    x, w, y = (np.ascontiguousarray(array[:, 0]) for array in row.operands())
    padding = layer.get_per_axis("padding")
    if row.pass_kind == "weight":
        return x, y, padding, w.shape[1:]
    if row.pass_kind == "forward":
        return x, np.broadcast_to(w, (len(x), *w.shape[1:])), padding, y.shape[1:]
    if layer.mode != "zeros" and (layer.mode != "circular" or x.shape != y.shape):
        return None
    anchors = [taps - 1 - pad_size for taps, pad_size in zip(w.shape[1:], padding, strict=True)]
    return y, np.broadcast_to(np.flip(w).copy(), (len(x), *w.shape[1:])), anchors, x.shape[1:]


def make_opencv_call(row: Row, threads: int) -> Call | None:
    if (
        row.layer.rank > 2
        or row.layer.mode != "zeros"
        or not (correlations := _convert_to_correlations(row))
    ):
        return None
    import cv2

    cv2.setNumThreads(threads)
    images, kernels, anchors, size = correlations
    anchor, crop = (*reversed(anchors), 0)[:2], (..., *map(slice, size))

    def call() -> Any:
        results = [
            cv2.filter2D(image, -1, kernel, anchor=anchor, borderType=cv2.BORDER_CONSTANT)[crop]
            for image, kernel in zip(
                map(np.atleast_2d, images), map(np.atleast_2d, kernels), strict=True
            )
        ]
        return sum(results) if row.pass_kind == "weight" else results

    return call


def make_scipy_call(name: str, row: Row, threads: int) -> Call | None:
    if not (correlations := _convert_to_correlations(row)):
        return None
    from scipy import fft, signal

    images, kernels, anchors, size = correlations
    mode = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}.get(
        row.layer.mode, row.layer.mode
    )
    sizes = zip(images.shape[1:], kernels.shape[1:], anchors, size, strict=True)
    pad_sizes = [(0, 0)] + [
        (pad_before, output_size + taps - 1 - input_size - pad_before)
        for input_size, taps, pad_before, output_size in sizes
    ]
    axes = tuple(range(1, images.ndim))
    flipped = np.flip(kernels if row.pass_kind == "weight" else kernels[:1], axes)

    def call() -> Any:
        with fft.set_workers(threads):
            result = getattr(signal, name)(np.pad(images, pad_sizes, mode), flipped, "valid", axes)
        return result.sum(0) if row.pass_kind == "weight" else result

    return call


ADAPTERS: dict[str, Callable[[Row, int], Call | None]] = {
    "convlib": make_cpu_call,
    "torch": make_torch_call,
    "onnxruntime": make_onnxruntime_call,
    "openvino": make_openvino_call,
    "ncnn": make_ncnn_call,
    "opencv": make_opencv_call,
    "fftconvolve": partial(make_scipy_call, "fftconvolve"),
    "oaconvolve": partial(make_scipy_call, "oaconvolve"),
}
