"""The known results of data/vectors.json."""

import json
from pathlib import Path

import numpy as np
import pytest

import convlib

CASES = json.loads((Path(__file__).parent / "data/vectors.json").read_text())

# Each loss of the output y, and its derivative.
LOSSES = {
    "ones": lambda y: (y.sum(), np.ones_like(y)),
    "sum_of_squares": lambda y: ((y * y).sum(), 2 * y),
    "mean_exp": lambda y: (np.exp(y).mean(), np.exp(y) / y.size),
    "mean": lambda y: (y.mean(), np.ones_like(y) / y.size),
}


def make_array(spec, dtype):
    size = int(np.prod(spec["shape"]))
    values = spec.get("values") or (np.arange(size) if spec["fill"] == "arange" else np.ones(size))
    return np.asarray(values, dtype).reshape(spec["shape"])


def compute_results(case, backend, dtype):
    x, w, bias = (
        case[name] and backend.put(make_array(case[name], dtype))
        for name in ("input", "weight", "bias")
    )
    args = dict(case["args"])
    if case["op"] == "pad":
        return {"output": backend.get(convlib.pad(x, args["padding"], args["mode"]))}
    if case["op"] == "im2col":
        return {"output": backend.get(convlib.im2col(x, **args)).transpose(0, 2, 1)}
    if case["op"] == "conv":
        del args["output_padding"]
    rank = w.ndim - 2
    name = f"{case['op']}{rank}d"
    actual = {"output": backend.get(getattr(convlib, name)(x, w, bias, **args))}
    if case["grad_output"]:
        actual["loss"], grad = LOSSES[case["grad_output"]](actual["output"].astype(np.float64))
        grad = backend.put(grad.astype(dtype))
        gradients = {
            "grad_input": getattr(convlib.grad, f"{name}_input")(x.shape, w, grad, **args),
            "grad_weight": getattr(convlib.grad, f"{name}_weight")(x, w.shape, grad, **args),
            "grad_bias": getattr(convlib.grad, f"conv{rank}d_bias")(grad),
        }
        actual |= {name: backend.get(gradient) for name, gradient in gradients.items()}
    return actual


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_result_matches_the_recorded_values(backend, case, dtype):
    actual = compute_results(case, backend, dtype)
    for name, spec in case["expect"].items():
        expected = make_array(spec, np.float64) if isinstance(spec, dict) else np.float64(spec)
        # `atol` assumes PyTorch's summation order; another order needs a few more ulps.
        atol = case["atol"][name]
        atol += 4 * np.finfo(dtype).eps * np.abs(expected).max() if atol else 0
        assert actual[name].shape == expected.shape
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=atol, err_msg=name)
