"""Compare PyTorch's OpInfo samples and error inputs with and without `enable`.

This is a script, because importing OpInfo changes global settings of PyTorch and Hypothesis.
"""

from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

import convlib

from .common import record_passes

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def compute_passes(op, sample):
    result = op(sample.input, *sample.args, **sample.kwargs)
    tensors = [sample.input, *sample.args, *sample.kwargs.values()]
    leaves = [
        tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.requires_grad
    ]
    grad_output = torch.arange(result.numel()).view(result.shape).cos().to(result.dtype)
    return [result, *(torch.autograd.grad(result, leaves, grad_output) if leaves else ())]


def check_sample(op, sample, dtype):
    expected = compute_passes(op, sample)
    with convlib.torch.enable(), record_passes() as executed_passes:
        results = compute_passes(op, sample)
    tolerance = TOLERANCES.get(dtype.to_real())
    is_supported = tolerance and expected[0].numel() and sample.input.numel()
    if dtype is not torch.bfloat16 or not torch.cpu.get_capabilities().get("amx_bf16"):
        assert set(executed_passes) == ({"output", "input", "weight"} if is_supported else set()), (
            sample
        )
    for result, expected_result in zip(results, expected, strict=True):
        error = tolerance * expected_result.abs().max().item() if is_supported else 0
        torch.testing.assert_close(result, expected_result, rtol=0, atol=error, check_stride=True)


def capture_error(op, sample):
    try:
        op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error), str(error)
    raise AssertionError(f"{op.name} raised no error for {sample}")


def main():
    counts = Counter()
    for op in op_db:
        if not op.name.startswith("nn.functional.conv"):
            continue
        for dtype in sorted(op.supported_dtypes("cpu"), key=str):
            has_gradient = dtype.is_floating_point or dtype.is_complex
            for sample in op.sample_inputs("cpu", dtype, requires_grad=has_gradient):
                check_sample(op, sample, dtype)
                counts["samples"] += 1
        for error_input in op.error_inputs("cpu") if op.error_inputs_func else ():
            expected = capture_error(op, error_input.sample_input)
            with convlib.torch.enable():
                assert capture_error(op, error_input.sample_input) == expected
            counts["errors"] += 1
    print(counts["samples"], counts["errors"])


if __name__ == "__main__":
    main()
