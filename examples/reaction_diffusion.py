"""Grow a Gray-Scott pattern on a torus, so that its picture tiles without a seam.

Run it as ``python -m examples.reaction_diffusion [--steps 8000] [--output pattern.png]``.
"""

import argparse
from typing import Any

import numpy as np
from matplotlib.image import imsave
from tqdm import trange

import convlib

from .devices import get_array_module, to_numpy

FEED, KILL = 0.0545, 0.062
DIFFUSION = (1.0, 0.5)  # of the substrate u, and of the activator v, which consumes it
LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 20


def make_linear_terms() -> tuple[np.ndarray, np.ndarray]:
    """One time step of diffusion, feeding and decay, as a depthwise weight and a bias."""
    weight = np.multiply.outer(DIFFUSION, LAPLACIAN)
    weight[:, 1, 1] += 1 - FEED, 1 - FEED - KILL
    return weight[:, None].astype("float32"), np.float32([FEED, 0])


def advance_state(state: Any, weight: Any, bias: Any) -> Any:
    """The next (2, H, W) concentrations."""
    u, v = state
    reaction_rate = u * v * v
    state = convlib.conv2d(state, weight, bias, padding=1, groups=2, padding_mode="circular")
    state[0] -= reaction_rate
    state[1] += reaction_rate
    return state


def make_initial_state(size: int) -> np.ndarray:
    """Returns u = 1 everywhere, and v = 1 in a few random squares."""
    state = np.stack([np.ones((size, size), "float32"), np.zeros((size, size), "float32")])
    for row, column in np.random.default_rng(0).integers(0, size, (size // 8, 2)):
        state[1, row : row + 6, column : column + 6] = 1
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--output", default="pattern.png")
    arguments = parser.parse_args()
    if arguments.size < 8:
        parser.error("--size must be 8 or more")
    state, weight, bias = map(
        get_array_module().asarray, (make_initial_state(arguments.size), *make_linear_terms())
    )
    for _ in trange(arguments.steps, desc="growing", unit="step"):
        state = advance_state(state, weight, bias)
    imsave(arguments.output, np.tile(to_numpy(state[1]), (2, 2)), cmap="magma")
    print(f"wrote {arguments.output}: four copies, side by side")


if __name__ == "__main__":
    main()
