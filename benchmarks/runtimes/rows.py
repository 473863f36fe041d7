"""The models and their inputs. PyTorch is not imported, so other runtimes avoid its threads."""

from typing import NamedTuple

import numpy as np


class ModelRow(NamedTuple):
    model: str
    input_shape: tuple[int, ...]
    lengths: tuple[int, ...] = ()  # If not empty, one input for each size of the last axis.

    def __str__(self) -> str:
        return f"{self.model}/{self.input_shape[0]}"

    def make_input(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self.input_shape, "float32")

    def make_timed_inputs(self) -> list[np.ndarray]:
        shapes = [(*self.input_shape[:-1], length) for length in self.lengths] or [self.input_shape]
        return [self._replace(input_shape=shape).make_input() for shape in shapes]


_CLASSIFIERS = (
    "resnet-18",
    "resnet-50",
    "regnet-y-800mf",
    "mobilenet-v2",
    "efficientnet-b0",
    "convnext-t",
)
ROWS = [
    *[ModelRow(model, (batch, 3, 224, 224)) for model in _CLASSIFIERS for batch in (1, 8)],
    ModelRow("unet-3d", (1, 1, 96, 96, 96)),
    ModelRow("vae-decoder", (1, 4, 16, 16)),  # to 128 x 128 pixels
    ModelRow("hifi-gan", (1, 128, 80)),  # to two seconds of speech
    # 20 clips of 1 to 3 seconds. A frozen module caches fewer programs, so none is reused.
    ModelRow("wav2vec2", (1, 32_000), tuple(range(16_000, 48_000, 1601))),
]
