"""Train a small CNN with `convlib.nn`, and plot its predictions for held-out digits.

Run it as ``python -m examples.digits [--output digits.png]``. The data are scikit-learn's copy of
the handwritten digits of E. Alpaydin and C. Kaynak.
"""

import argparse
from types import ModuleType
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

from convlib import nn, pad

from .devices import get_array_module, to_numpy

EPOCHS, BATCH_SIZE, LEARNING_RATE, MOMENTUM = 60, 32, 0.05, 0.9
HELD_OUT = 450


def forward(layers: list[nn.Conv2d], x: Any) -> list[Any]:
    """Returns each layer's input, and then the logits."""
    values = [x]
    for layer in layers[:-1]:
        values.append(layer(values[-1]).clip(0, None))
    return [*values, layers[-1](values[-1])]


def compute_gradients(layers: list[nn.Conv2d], x: Any, labels: Any, xp: ModuleType) -> list[Any]:
    """Returns the gradients of the mean cross-entropy: each layer's weight, and then its bias."""
    *inputs, logits = forward(layers, x)
    exp_logits = xp.exp(logits - logits.max(1, keepdims=True))
    grad_output = exp_logits / exp_logits.sum(1, keepdims=True)
    grad_output[xp.arange(len(x)), labels] -= 1
    grad_output /= len(x)
    parameter_grads: list[Any] = []
    for layer, input in zip(layers[::-1], inputs[::-1], strict=True):
        gradient = layer.backward(input, grad_output)
        parameter_grads[:0] = gradient.weight, gradient.bias
        grad_output = gradient.input * (input > 0)
    return parameter_grads


def train(images: Any, labels: Any, rng: np.random.Generator, xp: ModuleType) -> list[nn.Conv2d]:
    options = {"device": "cpu" if xp is np else "cuda", "rng": rng}
    layers = [
        nn.Conv2d(1, 32, 3, padding=1, **options),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, **options),
        nn.Conv2d(32, 10, 4, **options),  # It covers the whole image, as a linear layer would.
    ]
    parameters = [array for layer in layers for array in (layer.weight, layer.bias)]
    velocities = [xp.zeros_like(array) for array in parameters]
    padded = pad(images, (1, 1))
    for epoch in trange(EPOCHS, desc="training", unit="epoch"):
        order = xp.asarray(rng.permutation(len(images)))
        for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            row, column = rng.integers(0, 3, 2)  # Random shifts augment the data.
            shifted = padded[batch, :, row : row + 8, column : column + 8]
            parameter_grads = compute_gradients(layers, shifted, labels[batch], xp)
            for array, velocity, grad in zip(parameters, velocities, parameter_grads, strict=True):
                velocity[...] = MOMENTUM * velocity + grad
                array -= LEARNING_RATE * (1 - epoch / EPOCHS) * velocity
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="digits.png")
    arguments = parser.parse_args()
    xp, rng, digits = get_array_module(), np.random.default_rng(arguments.seed), load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    test_indices, train_indices = np.split(rng.permutation(len(images)), [HELD_OUT])

    layers = train(
        xp.asarray(images[train_indices]), xp.asarray(digits.target[train_indices]), rng, xp
    )
    predictions = to_numpy(forward(layers, xp.asarray(images[test_indices]))[-1]).argmax(1).ravel()
    is_correct = predictions == digits.target[test_indices]
    print(f"accuracy on {HELD_OUT} held-out digits: {is_correct.mean():.1%}")

    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle("Predictions for held-out digits, mistakes first")
    for axes, i in zip(figure.subplots(3, 12).flat, np.argsort(is_correct), strict=False):
        axes.imshow(images[test_indices[i], 0], cmap="gray_r")
        axes.set_title(str(predictions[i]), color="black" if is_correct[i] else "red")
        axes.set_axis_off()
    figure.savefig(arguments.output)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
