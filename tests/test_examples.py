"""The examples, run as a user would, and against PyTorch, SciPy and NumPy."""

import os
import re
from importlib import import_module

import numpy as np
import pytest

from .checker import assert_accurate, draw_array
from .processes import run_python

for name in ("scipy", "skimage", "sklearn", "matplotlib", "tqdm", "huggingface_hub", "safetensors"):
    pytest.importorskip(name)

needs_download = pytest.mark.skipif(
    not os.environ.get("CONVLIB_TEST_DOWNLOADS"),
    reason="needs a model from huggingface.co: set CONVLIB_TEST_DOWNLOADS=1",
)


def run_example(name, output, *arguments):
    process = run_python("-m", f"examples.{name}", "--output", output, *arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def is_nonblank_image(path):
    return import_module("matplotlib.image").imread(path)[..., :3].std() > 0.05


@needs_download
def test_classify_labels_the_sample_image_as_a_cat(tmp_path):
    lines = run_example("classify", tmp_path / "cat.png").splitlines()
    assert len(lines) == 6
    assert re.search("tabby|cat", lines[0])
    assert is_nonblank_image(tmp_path / "cat.png")


@needs_download
def test_classify_logits_match_pytorch():
    torch = pytest.importorskip("torch")
    from examples import classify

    functional = torch.nn.functional
    state = classify.load_file(classify.hf_hub_download(classify.MODEL, "model.safetensors"))
    image = classify.normalize_photo(classify.Image.fromarray(classify.data.chelsea()))
    tensors = {key: torch.tensor(array).double() for key, array in state.items()}

    def run_conv_and_norm(x, conv, norm, stride):
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *[tensors[f"{norm}.{key}"] for key in keys])

    x = run_conv_and_norm(torch.tensor(image).double()[None], "conv1", "bn1", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        block, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        y = run_conv_and_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = run_conv_and_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + run_conv_and_norm(y, f"{block}.conv2", f"{block}.bn2", 1)).relu()
    expected = functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])[0]
    logits = classify.run_resnet18(classify.fold_batch_norms(state, np), image, np)
    assert_accurate(logits, expected.numpy())


def test_digits_reach_97_percent(tmp_path):
    stdout = run_example("digits", tmp_path / "digits.png")
    assert float(re.search(r"held-out digits: (.*)%", stdout)[1]) >= 97
    assert is_nonblank_image(tmp_path / "digits.png")


def test_reaction_diffusion_step_matches_the_gray_scott_equation(rng, tmp_path):
    from examples import reaction_diffusion as model

    def compute_laplacian(field):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        return (
            sum(np.roll(field, shift, (0, 1)) * (0.05 if all(shift) else 0.2) for shift in shifts)
            - field
        )

    state = rng.random((2, 20, 30), "float32")
    u, v = state.astype("float64")
    expected = [
        u + compute_laplacian(u) - u * v**2 + model.FEED * (1 - u),
        v + compute_laplacian(v) / 2 + u * v**2 - (model.FEED + model.KILL) * v,
    ]
    assert_accurate(model.advance_state(state, *model.make_linear_terms()), np.array(expected))
    run_example("reaction_diffusion", tmp_path / "pattern.png", "--size=64", "--steps=1000")
    assert is_nonblank_image(tmp_path / "pattern.png")


def test_audio_stream_matches_scipy_for_any_block_length(rng, tmp_path):
    from examples import audio

    sound, response = draw_array(rng, (2, 1, 3000), "float32"), draw_array(rng, 255, "float32")
    blocks = np.split(sound, [1, 100, 101, 1500], 2)
    result = np.concatenate(list(audio.filter_blocks(blocks, response[None, None, ::-1], np)), 2)
    assert_accurate(result, audio.signal.lfilter(response.astype("float64"), 1, sound))

    stdout = run_example("audio", tmp_path / "tune.wav")
    assert float(re.search("one-shot result: (.*)", stdout)[1]) < 1e-6
    halves = np.split(audio.wavfile.read(tmp_path / "tune.wav")[1].astype("float64"), 2)
    hiss_before, hiss_after = (np.diff(half, 2).std() for half in halves)
    assert hiss_after < hiss_before / 10


def test_skimage_pipeline_finds_the_same_vessels_under_enable():
    process = run_python("-m", "examples.skimage_pipeline")
    assert process.returncode == 0, process.stderr
    assert 0 < float(re.search("largest difference: (.*?),", process.stdout)[1]) < 1e-14
    assert re.search(r"vessel pixels: \d{5,}, changed pixels: 0", process.stdout)


@pytest.mark.parametrize("name", ["classify", "audio"])
def test_example_reports_an_unreadable_input_file(name):
    process = run_python("-m", f"examples.{name}", __file__)
    assert process.returncode == 2
    assert "error: cannot" in process.stderr
