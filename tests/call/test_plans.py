"""`plan_convolution`, and `explain`, which is built on it."""

import functools
import inspect

import numpy as np
import pytest

import convlib
from convlib import grad
from convlib._convolution import OUTPUT, Convolution, plan_convolution

CONV1D = Convolution(rank=1, transposed=False)
FUNCTIONS = [
    function
    for module in (convlib.functional, grad)
    for name, function in vars(module).items()
    if name.removeprefix("conv").removeprefix("_transpose")[:2] in ("1d", "2d", "3d")
]


def test_equivalent_calls_share_a_plan():
    plans = [
        plan_convolution(OUTPUT, fields, (np.ones((1, 4)), np.ones((1, 1, 2)), None, None, None))
        for fields in (CONV1D, tuple(CONV1D))
    ]
    assert plans[0] is plans[1]


@pytest.mark.parametrize("convert", [np.array, list])
def test_plan_runs_on_other_operands_of_the_same_layout(convert):
    def make_operands(value):
        return convert([[value, 1.0]]), np.ones((1, 1, 2)), None, None, None

    plan = plan_convolution(OUTPUT, CONV1D, make_operands(0.0))
    assert [plan.run(make_operands(value)).item() for value in (2.0, 3.0)] == [3, 4]


def test_bound_plan_reads_its_operands_on_each_call():
    x, out = np.zeros((1, 4)), np.empty((1, 4))
    operands = (x, convlib.pack(np.full((1, 1, 1), 2.0)), None, None, out)
    run = plan_convolution(OUTPUT, CONV1D, operands).bind(operands)
    x += 3
    run()
    assert out.tolist() == [[6] * 4]


def test_bind_rejects_an_out_that_overlaps_the_input():
    x = np.zeros((1, 4))
    operands = (x, np.ones((1, 1, 1)), None, None, x)
    with pytest.raises(convlib.ShapeError, match="overlap"):
        plan_convolution(OUTPUT, CONV1D, operands).bind(operands)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_explain_creates_the_plan_that_the_call_uses(function, monkeypatch):
    rank = int(next(filter(str.isdigit, function.__name__)))
    x, w = np.ones((2, 4, *[7] * rank)), np.ones((4, 2, *[2] * rank))
    options = {"stride": 2, "padding": 1, "dilation": 3, "groups": 2, "precision": "strict"}
    is_transposed = "transpose" in function.__name__
    options |= {"output_padding": 1} if is_transposed else {"padding_mode": "reflect"}
    y = getattr(convlib, f"conv{'_transpose' * is_transposed}{rank}d")(x, w, **options)
    options |= {"input": x, "weight": w, "grad_output": y, "bias": np.ones(4)}
    options |= {"input_size": x.shape, "weight_size": w.shape, "activation": "relu"}
    parameters = inspect.signature(function).parameters
    arguments = {name: value for name, value in options.items() if name in parameters}
    convlib.explain(function, **arguments)
    monkeypatch.setattr("convlib._call.plans._create_plan", None)
    function(**arguments)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing a required argument: 'weight'"),
        ((1,), {"strides": 1}, "unexpected keyword argument 'strides'"),
        ((1,), {"weight": 1}, "multiple values for argument 'weight'"),
        ((1,) * 7, {}, "too many positional arguments"),
    ],
)
def test_explain_rejects_arguments_that_do_not_match_the_signature(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        convlib.explain(convlib.conv1d, [[1]], *args, **kwargs)


def test_explain_accepts_a_decorated_function():
    decorated = functools.wraps(convlib.conv_tbc)(lambda *_: None)
    x, w = np.ones((5, 2, 3)), np.ones((2, 3, 4))
    assert convlib.explain(decorated, x, w) == convlib.explain(convlib.conv_tbc, x, w)
