"""Four well-known architectures in standard PyTorch. `width` scales them down for the tests."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, *body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def _make_conv_norm(
    in_channels: int, out_channels: int, taps: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _make_classifier(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)]


def make_resnet18(width: int = 64) -> nn.Module:
    """He et al., "Deep Residual Learning for Image Recognition", 2015."""
    layers = [_make_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for in_channels, out_channels in pairwise(
        width * multiplier for multiplier in (1, 1, 1, 2, 2, 4, 4, 8, 8)
    ):
        stride = out_channels // in_channels
        block = Residual(
            _make_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(inplace=True),
            _make_conv_norm(out_channels, out_channels, 3),
            shortcut=_make_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else None,
        )
        layers += [block, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *_make_classifier(8 * width))


def make_mobilenet_v2(width: int = 32) -> nn.Module:
    """Sandler et al., "MobileNetV2: Inverted Residuals and Linear Bottlenecks", 2018."""
    stages = [  # expansion, channels, blocks, first stride
        (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
        (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
    ]  # fmt: skip
    layers = [_make_conv_norm(3, width, 3, 2), nn.ReLU6(inplace=True)]
    in_channels = width
    for expansion, channels, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden, out_channels = in_channels * expansion, channels * width // 32
            body = (
                [_make_conv_norm(in_channels, hidden, 1), nn.ReLU6(inplace=True)]
                if expansion > 1
                else []
            )
            body += [_make_conv_norm(hidden, hidden, 3, stride, hidden), nn.ReLU6(inplace=True)]
            body += [_make_conv_norm(hidden, out_channels, 1)]
            layers += [Residual(*body)] if (stride, in_channels) == (1, out_channels) else body
            in_channels = out_channels
    layers += [_make_conv_norm(in_channels, 40 * width, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, *_make_classifier(40 * width))


def _make_double_conv3d(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (in_channels, out_channels):
        layers += [nn.Conv3d(channels, out_channels, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class _UNetLevel(nn.Module):
    def __init__(self, in_channels: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.encode = _make_double_conv3d(in_channels, width)
        self.below = nn.Sequential(
            nn.MaxPool3d(2),
            _UNetLevel(width, 2 * width, levels_below - 1)
            if levels_below > 1
            else _make_double_conv3d(width, 2 * width),
            nn.ConvTranspose3d(2 * width, width, 2, 2),
        )
        self.decode = _make_double_conv3d(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.encode(x)
        return self.decode(torch.cat([skip, self.below(skip)], 1))


def make_unet3d(width: int = 16) -> nn.Module:
    """Four resolutions, after Cicek et al., "3D U-Net", 2016."""
    return nn.Sequential(_UNetLevel(1, width, 3), nn.Conv3d(width, 2, 1))


class _ReceptiveFields(nn.Module):
    """The mean of three stacks of dilated residual blocks, with 3, 7 and 11 taps."""

    def __init__(self, channels: int) -> None:
        super().__init__()

        def conv(taps: int, dilation: int) -> list[nn.Module]:
            padding = taps // 2 * dilation
            return [nn.LeakyReLU(0.1), nn.Conv1d(channels, channels, taps, 1, padding, dilation)]

        self.stacks = nn.ModuleList(
            nn.Sequential(*[Residual(*conv(taps, d), *conv(taps, 1)) for d in (1, 3, 5)])
            for taps in (3, 7, 11)
        )

    def forward(self, x: Tensor) -> Tensor:
        return sum(stack(x) for stack in self.stacks) / 3


def make_vocoder(width: int = 512) -> nn.Module:
    """The V1 generator of Kong et al., "HiFi-GAN", 2020: 256 samples for each mel frame."""
    layers: list[nn.Module] = [nn.Conv1d(80, width, 7, padding=3)]
    for stride in (8, 8, 2, 2):
        upsample = nn.ConvTranspose1d(width, width // 2, 2 * stride, stride, stride // 2)
        width //= 2
        layers += [nn.LeakyReLU(0.1), upsample, _ReceptiveFields(width)]
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


class ModelSpec(NamedTuple):
    build: Callable[..., nn.Module]
    input_shape: tuple[int, ...]
    channels_last: torch.memory_format | None


MODELS = {
    "resnet18": ModelSpec(make_resnet18, (8, 3, 224, 224), torch.channels_last),
    "mobilenet_v2": ModelSpec(make_mobilenet_v2, (8, 3, 224, 224), torch.channels_last),
    "unet3d": ModelSpec(make_unet3d, (1, 1, 64, 64, 64), torch.channels_last_3d),
    "vocoder": ModelSpec(make_vocoder, (1, 80, 32), None),
}
