"""`explain`, which plans a public call from its arguments without running it."""

from collections.abc import Callable
from functools import partial
from inspect import signature, unwrap
from operator import itemgetter
from types import FunctionType
from typing import Any, TypeAlias

from . import functional, grad, padding
from ._call import bias, windows
from ._call.arguments import check_accumulate, parse_real
from ._call.checks import Operation
from ._call.explain import Plan
from ._call.operands import is_dask
from ._call.plans import describe_dask_result
from ._convolution import (
    INPUT_GRADIENT,
    OUTPUT,
    TRANSPOSED_WEIGHT_GRADIENT,
    WEIGHT_GRADIENT,
    Convolution,
    plan_convolution,
)

_Arguments: TypeAlias = dict[str, Any]  # every argument of a public function, by parameter name
_get_window_options = itemgetter("kernel_size", "stride", "padding", "dilation", "padding_mode")


def _explain_call(operation: Operation, rank: int, transposed: bool, arguments: _Arguments) -> Plan:
    convolution = Convolution(
        rank,
        transposed,
        arguments["stride"],
        arguments["padding"],
        arguments["dilation"],
        arguments["groups"],
        arguments.get("padding_mode", "zeros"),
        arguments.get("output_padding", 0),
        arguments.get("output_size"),
        arguments["precision"],
    )
    out, accumulate = arguments["out"], arguments.get("accumulate", False)
    check_accumulate(out, accumulate)
    parse_real("alpha", arguments.get("alpha", 1.0))
    residual = out if accumulate else arguments.get("residual")
    first, second = arguments[operation.first_name], arguments[operation.second_name]
    return plan_convolution(
        operation,
        convolution,
        (first, second, arguments.get("bias"), residual, out),
        arguments.get("activation"),
        arguments.get("input_size", arguments.get("weight_size")),
    ).describe()


def _explain_time_major(arguments: _Arguments) -> Plan:
    return functional._plan_time_major(**arguments)[0].describe()


def _explain_bias_gradient(rank: int, arguments: _Arguments) -> Plan:
    if is_dask(arguments["grad_output"]):
        return describe_dask_result(grad._compute_bias_gradient(rank, **arguments))
    check_accumulate(arguments["out"], arguments["accumulate"])
    return bias.describe_bias_gradient(rank, **arguments)


def _explain_pad(arguments: _Arguments) -> Plan:
    if is_dask(arguments["input"]):
        return describe_dask_result(padding.pad(**arguments))
    return windows.describe_pad(**arguments)


def _explain_pad_gradient(arguments: _Arguments) -> Plan:
    if is_dask(arguments["grad_output"]):
        return describe_dask_result(grad.pad(**arguments))
    return windows.describe_pad_gradient(**arguments)


def _explain_im2col(arguments: _Arguments) -> Plan:
    return windows.describe_im2col(arguments["input"], _get_window_options(arguments))


def _explain_col2im(arguments: _Arguments) -> Plan:
    options = _get_window_options(arguments)
    return windows.describe_col2im(arguments["columns"], arguments["output_size"], options)


_EXPLAINERS: dict[Callable[..., Any], Callable[[_Arguments], Plan]] = {
    functional.conv1d: partial(_explain_call, OUTPUT, 1, False),
    functional.conv2d: partial(_explain_call, OUTPUT, 2, False),
    functional.conv3d: partial(_explain_call, OUTPUT, 3, False),
    functional.conv_transpose1d: partial(_explain_call, OUTPUT, 1, True),
    functional.conv_transpose2d: partial(_explain_call, OUTPUT, 2, True),
    functional.conv_transpose3d: partial(_explain_call, OUTPUT, 3, True),
    functional.conv_tbc: _explain_time_major,
    grad.conv1d_input: partial(_explain_call, INPUT_GRADIENT, 1, False),
    grad.conv2d_input: partial(_explain_call, INPUT_GRADIENT, 2, False),
    grad.conv3d_input: partial(_explain_call, INPUT_GRADIENT, 3, False),
    grad.conv_transpose1d_input: partial(_explain_call, INPUT_GRADIENT, 1, True),
    grad.conv_transpose2d_input: partial(_explain_call, INPUT_GRADIENT, 2, True),
    grad.conv_transpose3d_input: partial(_explain_call, INPUT_GRADIENT, 3, True),
    grad.conv1d_weight: partial(_explain_call, WEIGHT_GRADIENT, 1, False),
    grad.conv2d_weight: partial(_explain_call, WEIGHT_GRADIENT, 2, False),
    grad.conv3d_weight: partial(_explain_call, WEIGHT_GRADIENT, 3, False),
    grad.conv_transpose1d_weight: partial(_explain_call, TRANSPOSED_WEIGHT_GRADIENT, 1, True),
    grad.conv_transpose2d_weight: partial(_explain_call, TRANSPOSED_WEIGHT_GRADIENT, 2, True),
    grad.conv_transpose3d_weight: partial(_explain_call, TRANSPOSED_WEIGHT_GRADIENT, 3, True),
    grad.conv1d_bias: partial(_explain_bias_gradient, 1),
    grad.conv2d_bias: partial(_explain_bias_gradient, 2),
    grad.conv3d_bias: partial(_explain_bias_gradient, 3),
    grad.pad: _explain_pad_gradient,
    padding.pad: _explain_pad,
    padding.im2col: _explain_im2col,
    padding.col2im: _explain_col2im,
}


def _list_parameters(function: Callable[..., Any]) -> tuple[list[str], _Arguments, set[str]]:
    """Return the names of the positional parameters, the defaults, and all parameter names."""
    parameters = signature(function).parameters
    positional_names = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return positional_names, defaults, set(parameters)


_PARAMETERS = {function: _list_parameters(function) for function in _EXPLAINERS}


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan for ``function(*args, **kwargs)``, which is checked but not run.

    `function` is a convolution, a gradient, `pad`, `im2col` or `col2im`.

    >>> x, w = np.ones((1, 8, 64, 64), "float32"), np.ones((8, 1, 3, 3), "float32")
    >>> plan = convlib.explain(convlib.conv2d, x, w, groups=8)
    >>> plan.device, plan.algorithm
    ('cpu', 'stencil')
    """
    if hasattr(function, "__wrapped__"):
        function = unwrap(function)
    if not isinstance(function, FunctionType) or function not in _EXPLAINERS:
        raise TypeError(
            f"explain takes a convlib function that runs a kernel, such as conv2d, not {function!r}"
        )
    # `Signature.bind` would double the time of this function, so it is used only to raise.
    positional_names, defaults, parameter_names = _PARAMETERS[function]
    passed = dict(zip(positional_names, args, strict=False), **kwargs)
    arguments = defaults | passed
    if len(passed) != len(args) + len(kwargs) or arguments.keys() != parameter_names:
        signature(function).bind(*args, **kwargs)
    return _EXPLAINERS[function](arguments)
