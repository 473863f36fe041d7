"""Each runtime's call for a row. Each adapter imports its own library, in a separate process."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..libraries import import_openvino
from .rows import ModelRow

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ModelCall = Callable[[np.ndarray], Any]


def get_onnx_path(row: ModelRow) -> Path:
    directory = Path(tempfile.gettempdir(), "convlib-runtimes")
    return directory / f"{row.model}-{'x'.join(map(str, row.input_shape))}.onnx"


def export_onnx(row: ModelRow) -> None:
    import torch

    from .models import build_model

    model, x = build_model(row)
    path = get_onnx_path(row)
    path.parent.mkdir(exist_ok=True)
    partial_path = path.with_suffix(".part")
    dynamic_shapes = ({x.ndim - 1: torch.export.Dim.DYNAMIC},) if row.lengths else None
    torch.onnx.export(
        model, (x,), partial_path, dynamic_shapes=dynamic_shapes, external_data=False, verbose=False
    )
    partial_path.rename(path)


def make_frozen_call(row: ModelRow) -> ModelCall:
    import torch

    import convlib.torch

    from .models import build_model

    model, x = build_model(row)
    frozen = convlib.torch.freeze(model, x)
    return lambda x: frozen(torch.from_numpy(x))


def make_onnxruntime_call(row: ModelRow) -> ModelCall:
    import onnxruntime

    session = onnxruntime.InferenceSession(get_onnx_path(row))
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def make_openvino_call(row: ModelRow) -> ModelCall:
    # OpenVINO defaults to bfloat16 on processors that support it.
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    model = import_openvino().Core().compile_model(get_onnx_path(row), "CPU", settings)
    request = model.create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


def make_compiled_call(row: ModelRow) -> ModelCall:
    import torch

    from .models import build_model

    model, _ = build_model(row)
    torch.compiler.reset()
    torch._inductor.config.freezing = True
    compiled = torch.compile(model)
    return torch.no_grad()(lambda x: compiled(torch.from_numpy(x)))


ADAPTERS: dict[str, Callable[[ModelRow], ModelCall]] = {
    "convlib": make_frozen_call,
    "onnxruntime": make_onnxruntime_call,
    "openvino": make_openvino_call,
    "compile": make_compiled_call,
}
