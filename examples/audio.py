"""Remove high-frequency noise from a sound block by block, as a real-time filter must.

Run it as ``python -m examples.audio [sound.wav] [--output filtered.wav]``. The result plays the
sound twice: the original, and then the filtered one.
"""

import argparse
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from scipy import signal
from scipy.io import wavfile
from tqdm import tqdm

import convlib

from .devices import get_array_module, to_numpy

TAPS, BLOCK_SIZE, CUTOFF_HZ = 255, 512, 1500


def filter_blocks(blocks: Iterable[Any], weight: Any, xp: ModuleType) -> Iterator[Any]:
    """Filter (channels, 1, samples) blocks of any lengths, as ``padding="causal"`` does the whole.

    The first block is padded with zeros, and each later one with the samples that precede it.
    """
    history, history_length = None, weight.shape[-1] - 1
    for block in blocks:
        padded = (
            convlib.pad(block, [(history_length, 0)])
            if history is None
            else xp.concatenate([history, block], 2)
        )
        history = padded[..., block.shape[-1] :]
        yield convlib.conv1d(padded, weight)


def make_noisy_tune(rate: int) -> np.ndarray:
    time = np.arange(rate // 2) / rate
    frequencies = 440 * 2 ** (np.array([0, 4, 7, 12, 7, 4]) / 12)
    tune = (np.sin(2 * np.pi * frequencies[:, None] * time) * np.exp(-6 * time)).ravel()
    return 0.5 * tune + 0.03 * np.random.default_rng(0).standard_normal(len(tune))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", nargs="?", help="a WAV file; by default, a tune with hiss")
    parser.add_argument("--output", default="filtered.wav")
    arguments = parser.parse_args()
    try:
        rate, sound = (
            wavfile.read(arguments.sound) if arguments.sound else (44100, make_noisy_tune(44100))
        )
        sound = sound.reshape(len(sound), -1).T[:, None].astype("float32")
        response = signal.firwin(TAPS, CUTOFF_HZ, fs=rate).astype("float32")
    except (OSError, ValueError) as error:
        parser.error(f"cannot filter {arguments.sound} as a WAV file: {error}")
    sound -= sound.mean()  # 8-bit files are unsigned.
    sound *= 0.7 / max(np.abs(sound).max(), 1e-9)

    xp = get_array_module()
    # convlib correlates, so an impulse response goes in reversed.
    x, weight = xp.asarray(sound), xp.asarray(response[None, None, ::-1])
    blocks = [x[..., start : start + BLOCK_SIZE] for start in range(0, x.shape[-1], BLOCK_SIZE)]
    streamed = xp.concatenate(
        list(filter_blocks(tqdm(blocks, desc="filtering", unit="block"), weight, xp)), 2
    )
    one_shot = convlib.conv1d(x, weight, padding="causal")
    print(
        f"largest difference from the one-shot result: {float(abs(streamed - one_shot).max()):.1e}"
    )

    comparison = np.concatenate([sound, to_numpy(streamed)], 2)[:, 0].T
    wavfile.write(arguments.output, rate, (32767 * comparison.clip(-1, 1)).astype("int16"))
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
