"""Classify a photograph with a pretrained ResNet-18, in NumPy and convlib alone.

Run it as ``python -m examples.classify [photo] [--output classify.png]``. The first run downloads
47 MB from huggingface.co: timm's weights, by Ross Wightman and others (arXiv:2110.00476), and the
ImageNet class names in the configuration of microsoft/resnet-50.
"""

import argparse
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import convlib

from .devices import get_array_module, to_numpy

MODEL, NAMES = "timm/resnet18.a1_in1k", "microsoft/resnet-50"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIZE = 288  # The size at which the model's publisher evaluates it.


def fold_batch_norms(state: dict[str, np.ndarray], xp: ModuleType) -> dict[str, tuple[Any, Any]]:
    """Each layer's packed weight and its bias, with the batch norm that follows it folded in."""
    layers = {"fc": (state["fc.weight"][..., None, None], state["fc.bias"])}
    for key in state:
        if key.endswith(".running_var"):
            norm = key.removesuffix(".running_var")
            conv = norm.replace("bn", "conv").replace("downsample.1", "downsample.0")
            scale = state[f"{norm}.weight"] / np.sqrt(state[key] + 1e-5)
            bias = state[f"{norm}.bias"] - scale * state[f"{norm}.running_mean"]
            layers[conv] = state[f"{conv}.weight"] * scale[:, None, None, None], bias
    return {name: (convlib.pack(xp.asarray(w)), xp.asarray(b)) for name, (w, b) in layers.items()}


def max_pool(x: Any, xp: ModuleType) -> Any:
    """3 x 3 with stride 2. It follows a ReLU, so padding with zeros changes no maximum."""
    x = convlib.pad(x, (1, 1))
    x = xp.maximum(xp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return xp.maximum(xp.maximum(x[..., :-2:2], x[..., 1:-1:2]), x[..., 2::2])


def run_resnet18(layers: dict[str, tuple[Any, Any]], image: Any, xp: ModuleType) -> Any:
    """The logits of a normalised (3, H, W) image."""
    x = max_pool(convlib.conv2d(image, *layers["conv1"], 2, 3, activation="relu"), xp)
    for block in [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]:
        shortcut = layers.get(f"{block}.downsample.0")
        stride = 2 if shortcut else 1
        y = convlib.conv2d(x, *layers[f"{block}.conv1"], stride, 1, activation="relu")
        x = convlib.conv2d(x, *shortcut, stride) if shortcut else x
        x = convlib.conv2d(y, *layers[f"{block}.conv2"], 1, 1, residual=x, activation="relu")
    return convlib.conv2d(x.mean((1, 2), keepdims=True), *layers["fc"]).ravel()


def normalize_photo(photo: Image.Image) -> np.ndarray:
    square = ImageOps.fit(photo, (SIZE, SIZE), Image.Resampling.BICUBIC)
    return ((np.asarray(square, "float32") / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, Stefan van der Walt's cat")
    parser.add_argument("--output", default="classify.png")
    arguments = parser.parse_args()
    try:
        photo = Image.open(arguments.photo) if arguments.photo else Image.fromarray(data.chelsea())
        photo = ImageOps.exif_transpose(photo).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read {arguments.photo} as a picture: {error}")

    xp = get_array_module()
    layers = fold_batch_norms(load_file(hf_hub_download(MODEL, "model.safetensors")), xp)
    names = json.loads(Path(hf_hub_download(NAMES, "config.json")).read_bytes())["id2label"]
    logits = to_numpy(run_resnet18(layers, xp.asarray(normalize_photo(photo)), xp))
    exp_logits = np.exp(logits - logits.max())
    top_classes = {i: names[str(i)].split(",")[0] for i in np.argsort(-logits)[:5]}
    for index, name in top_classes.items():
        print(f"{exp_logits[index] / exp_logits.sum():6.1%}  {name}")

    figure = Figure((9, 3), layout="constrained")
    picture, bars = figure.subplots(1, 2)
    picture.imshow(photo)
    picture.set_axis_off()
    bars.barh(
        range(0, -5, -1),
        exp_logits[list(top_classes)] / exp_logits.sum(),
        tick_label=list(top_classes.values()),
    )
    bars.set_xlabel("probability")
    figure.savefig(arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
