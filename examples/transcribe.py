"""Transcribe English speech clips of different lengths with one frozen wav2vec 2.0 model.

Run it as ``python -m examples.transcribe first.wav second.wav ...``. The first run downloads 360 MB
from huggingface.co: the weights of Baevski and others (arXiv:2006.11477).
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import convlib.torch

MODEL = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16_000


def read_clip(path: str) -> np.ndarray:
    """Return a WAV file's samples as one channel at `SAMPLE_RATE`, in the file's own scale."""
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1, dtype="float32")
    return convlib.signal.resample_poly(mono, SAMPLE_RATE, rate)


@torch.no_grad()
def transcribe_clip(model: Callable[..., Any], processor: Any, inputs: Any) -> tuple[str, float]:
    """Return the text, and the seconds that `model` took."""
    start = time.perf_counter()
    logits = model(**inputs).logits
    seconds = time.perf_counter() - start
    return processor.batch_decode(logits.argmax(-1))[0], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", help="WAV files")
    parser.add_argument("--model", default=MODEL, help="a name on huggingface.co, or a directory")
    arguments = parser.parse_args()
    try:
        clips = list(map(read_clip, arguments.clips))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read a clip: {error}")

    processor = Wav2Vec2Processor.from_pretrained(arguments.model)
    model = Wav2Vec2ForCTC.from_pretrained(arguments.model)
    calls = [processor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt") for clip in clips]
    frozen = convlib.torch.freeze(model, **calls[0])  # One export serves every length.

    for path, clip, inputs in zip(arguments.clips, clips, calls, strict=True):
        print(f"{path}, {len(clip) / SAMPLE_RATE:.1f} s")
        for label, module in (("frozen", frozen), ("eager", model)):
            text, seconds = transcribe_clip(module, processor, inputs)
            print(f"  {label:6} {seconds * 1e3:5.0f} ms: {text}")


if __name__ == "__main__":
    main()
