"""Backward, double backward and forward mode, against finite differences and PyTorch."""

import pytest

import convlib

from .common import F, assert_close, pytestmark, randn, record_passes, torch  # noqa: F401

adapter = convlib.torch

# Each entry is (function name, input shape, weight shape, options).
CALLS = [
    ("conv1d", (2, 2, 5), (3, 2, 2), {}),
    ("conv1d", (4, 6), (2, 2, 3), {"groups": 2, "padding": "causal", "padding_mode": "replicate"}),
    ("conv1d", (1, 2, 4), (2, 1, 2), {"groups": 2, "padding": 5, "padding_mode": "symmetric"}),
    ("conv2d", (1, 2, 4, 3), (2, 2, 2, 2), {"stride": (2, 1), "padding": [(0, 1), 1]}),
    ("conv2d", (2, 1, 3, 3), (2, 1, 2, 2),
     {"dilation": 2, "padding": 1, "padding_mode": "reflect"}),
    ("conv3d", (1, 2, 2, 3, 2), (2, 1, 2, 2, 1),
     {"groups": 2, "stride": 2, "padding": "same_lower", "padding_mode": "circular"}),
    ("conv_transpose1d", (2, 2, 3), (2, 2, 2), {"dilation": 3, "output_padding": 2, "groups": 2}),
    ("conv_transpose1d", (2, 2), (2, 1, 2),
     {"stride": 3, "padding": "same", "output_size": (1, 8)}),
    ("conv_transpose2d", (1, 2, 2, 2), (2, 1, 3, 2),
     {"stride": 2, "padding": 1, "output_size": (4, 2)}),
    ("conv_transpose3d", (1, 2, 1, 2, 2), (2, 1, 2, 1, 2), {"stride": (1, 2, 1)}),
]  # fmt: skip
each_call = pytest.mark.parametrize(
    "call", CALLS, ids=lambda call: f"{call[0]}-{'-'.join(call[3])}"
)


def make_function_and_tensors(call, dtype, fused):
    """Return a function of only the tensor arguments of `call`, and those tensors."""
    name, input_shape, weight_shape, options = call
    function = getattr(adapter, name)
    tensors = [randn(*shape, dtype=dtype, grad=True) for shape in (input_shape, weight_shape)]
    if not fused:
        return lambda x, w: function(x, w, **options), tensors
    shape = function(*tensors, **options).shape
    tensors += [randn(*s, dtype=dtype, grad=True) for s in ([shape[1 - len(weight_shape)]], shape)]
    options = options | {"alpha": -0.5, "activation": None if dtype.is_complex else "relu"}
    return lambda x, w, b, r: function(x, w, b, residual=r, **options), tensors


def check_derivatives(function, tensors):
    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradcheck(
        function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **checks)


@each_call
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_derivatives_match_finite_differences(call, dtype, fused):
    check_derivatives(*make_function_and_tensors(call, dtype, fused))


@pytest.mark.parametrize("complex_operand", range(3))
def test_derivatives_with_mixed_real_and_complex_operands(complex_operand):
    tensors = [
        randn(*shape, dtype=torch.complex128 if i == complex_operand else torch.float64, grad=True)
        for i, shape in enumerate([(1, 2, 4), (2, 2, 2), (2,)])
    ]
    check_derivatives(adapter.conv1d, tensors)


ACTIVATIONS = {
    "relu": F.relu, "relu6": F.relu6, "hardswish": F.hardswish, "sigmoid": torch.sigmoid,
    "tanh": torch.tanh, "silu": F.silu, "gelu": F.gelu,
    ("leaky_relu", 0.1): lambda y: F.leaky_relu(y, 0.1),
    ("leaky_relu", 0): lambda y: F.leaky_relu(y, 0),
    ("leaky_relu", -2): lambda y: F.leaky_relu(y, -2),
    ("clip", -1, 3.0): lambda y: y.clamp(-1, 3),
}  # fmt: skip


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_have_pytorchs_derivatives(activation):
    """The inputs include NaN and the points at which the activations are not differentiable."""
    x = torch.tensor([[-4, -3, -1, 0, 0.5, 1, 3, 6, 7, torch.nan]], dtype=torch.float64)
    w, residual = x.new_tensor([[[1]], [[-1]]]), torch.zeros(2, 10, dtype=torch.float64)

    def run_fused(x, residual):
        return adapter.conv1d(x, w, residual=residual, alpha=2, activation=activation)

    def run_unfused(x, residual):
        return ACTIVATIONS[activation](F.conv1d(x, w) + 2 * residual)

    def compute_derivatives(function):
        leaves = [x.clone().requires_grad_(), residual.clone().requires_grad_()]
        result = function(*leaves)
        first = torch.autograd.grad(result, leaves, torch.ones_like(result))
        tangent = torch.func.jvp(function, (x, residual), (x.cos(), residual + 1))[1]
        second = torch.func.hessian(lambda x: function(x, residual[:, :9]).square().sum())(x[:, :9])
        return function(x, residual), result, first, tangent, second

    torch.testing.assert_close(
        compute_derivatives(run_fused), compute_derivatives(run_unfused), equal_nan=True
    )


def test_compiled_activations_have_derivatives():
    def function(x, w):
        for activation in ("silu", ("leaky_relu", 0.25), ["clip", -1, 1]):
            x = adapter.conv1d(x, w, activation=activation)
        return x

    tensors = randn(2, 2, 9, grad=True), randn(2, 2, 2, grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = [run(*tensors) for run in (compiled, function)]
    assert_close(*[(y, *torch.autograd.grad(y.square().sum(), tensors)) for y in results])


def test_conv_tbc_matches_reference():
    tensors = [randn(*shape, grad=True) for shape in [(4, 2, 2), (2, 2, 3), (3,)]]
    check_derivatives(lambda *tensors: adapter.conv_tbc(*tensors, 1), tensors)


@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
def test_nested_transforms_match_pytorch(inner, outer):
    def compute_hessian(conv):
        def compute_loss(v):
            return conv(v[:8].view(1, 2, 4), v[8:16].view(2, 2, 2), v[16:]).sin().sum()

        return getattr(torch.func, outer)(getattr(torch.func, inner)(compute_loss))(values)

    values = randn(18)
    assert_close(compute_hessian(adapter.conv1d), compute_hessian(F.conv1d))


@each_call
@pytest.mark.parametrize(
    "dims",
    [
        (0, None, None, None),
        (None, 1, None, None),
        (None, None, 0, None),
        (2, None, None, 1),
        (0, 0, 1, 0),
    ],
    ids=str,
)
def test_vmap_of_results_and_gradients_matches_a_loop(call, dims):
    function, tensors = make_function_and_tensors(call, torch.float64, fused=True)
    samples = [
        [t.detach() if d is None else torch.randn_like(t) for _ in range(3)]
        for t, d in zip(tensors, dims, strict=True)
    ]
    stacks = [s[0] if d is None else torch.stack(s, d) for s, d in zip(samples, dims, strict=True)]
    gradient = torch.func.grad(lambda *tensors: function(*tensors).square().sum(), (0, 1, 2, 3))

    def compute_output_and_gradients(*tensors):
        return function(*tensors), *gradient(*tensors)

    expected = [
        torch.stack(parts)
        for parts in zip(*map(compute_output_and_gradients, *samples), strict=True)
    ]
    assert_close(list(torch.vmap(compute_output_and_gradients, dims)(*stacks)), expected)


def test_vmap_error_reports_per_sample_shapes():
    with pytest.raises(convlib.ShapeError, match=r"expected input\[1, 3, 5\] to have 2 channels"):
        torch.vmap(adapter.conv1d)(randn(4, 1, 3, 5), randn(4, 2, 2, 2))


@pytest.mark.parametrize("requested", [(), ("input",), ("weight",), ("input", "weight")], ids=str)
@pytest.mark.parametrize("method", ["requires_grad", "autograd.grad", "backward(inputs)"])
def test_only_needed_gradients_are_computed(requested, method):
    shapes = {"input": (1, 2, 5), "weight": (3, 2, 2), "bias": (3,)}
    leaf_names = (*requested, "bias")
    tensors = {
        n: randn(*s, grad=method != "requires_grad" or n in leaf_names) for n, s in shapes.items()
    }
    loss, leaves = adapter.conv1d(**tensors).sum(), [tensors[name] for name in leaf_names]
    with record_passes() as executed_passes:
        if method == "autograd.grad":
            torch.autograd.grad(loss, leaves)
        else:
            loss.backward(inputs=None if method == "requires_grad" else leaves)
    assert executed_passes == list(requested)


def test_backward_allows_mutated_result_and_rejects_mutated_operand():
    x, w = randn(1, 2, 5, grad=True), randn(3, 2, 2, grad=True)
    gradients = [torch.autograd.grad(f(x, w).relu_().sum(), w) for f in (adapter.conv1d, F.conv1d)]
    assert_close(*gradients)
    changed = x.clone()
    result = adapter.conv1d(changed, w)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
