"""The operands that a pretrained ResNet gives its convolutions in one step of training.

The weights are timm's, by Ross Wightman and others (arXiv:2110.00476), from huggingface.co. The
photographs are scikit-image's.
"""

from typing import NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch.nn import functional

_PHOTOS = (data.astronaut, data.chelsea, data.coffee, data.rocket)


class LayerOperands(NamedTuple):
    name: str
    x: np.ndarray
    w: np.ndarray
    y: np.ndarray  # the result's gradient
    stride: int
    padding: int


def _load_images() -> torch.Tensor:
    """Returns a batch of each photograph resized, and of its top left corner."""
    photos = [torch.from_numpy(photo()).permute(2, 0, 1)[None] / 255 for photo in _PHOTOS]
    images = [functional.interpolate(photo, (224, 224), mode="area") for photo in photos]
    return (torch.cat(images + [photo[..., :224, :224] for photo in photos]) - 0.45) / 0.225


def record_training_step(model: str) -> list[LayerOperands]:
    """Returns the operands of each convolution of `model`, ``resnet18`` or ``resnet50``."""
    state = load_file(hf_hub_download(f"timm/{model}.a1_in1k", "model.safetensors"))
    recorded = []

    def conv(x: torch.Tensor, name: str, stride: int = 1) -> torch.Tensor:
        w = state[f"{name}.weight"]
        y = functional.conv2d(x, w, None, stride, w.shape[-1] // 2)
        recorded.append((name, x, w, y, stride))
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        return functional.batch_norm(
            y, None, None, state[f"{norm}.weight"], state[f"{norm}.bias"], training=True
        )

    x = functional.max_pool2d(conv(_load_images().requires_grad_(), "conv1", 2).relu(), 3, 2, 1)
    blocks = sorted(key.removesuffix(".conv2.weight") for key in state if ".conv2." in key)
    for block in blocks:
        has_shortcut = f"{block}.downsample.0.weight" in state
        stride = 2 if has_shortcut and block != "layer1.0" else 1
        if f"{block}.conv3.weight" in state:
            y = conv(conv(x, f"{block}.conv1").relu(), f"{block}.conv2", stride)
            y = conv(y.relu(), f"{block}.conv3")
        else:
            y = conv(conv(x, f"{block}.conv1", stride).relu(), f"{block}.conv2")
        x = (y + (conv(x, f"{block}.downsample.0", stride) if has_shortcut else x)).relu()
    scores = functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
    loss = functional.cross_entropy(scores, torch.arange(len(scores)))
    gradients = torch.autograd.grad(loss, [item[3] for item in recorded])
    return [
        LayerOperands(
            name, *[t.detach().contiguous().numpy() for t in (x, w, y)], stride, w.shape[-1] // 2
        )
        for (name, x, w, _, stride), y in zip(recorded, gradients, strict=True)
    ]
