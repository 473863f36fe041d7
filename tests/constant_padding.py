"""A convolution that pads with any constant, which the public API offers only in the filters."""

from functools import cache

from convlib._call.checks import Operation
from convlib._common.geometry import Mode
from convlib._convolution import Convolution, plan_convolution


@cache  # A cache key holds only the address of its operation, which must therefore stay alive.
def _make_operation(fill_hex):
    def make_request(input_shape, weight_shape, options):
        request = options.convolution.make_request(input_shape, weight_shape)
        axes = [axis._replace(mode=axis.mode or Mode.CONSTANT) for axis in request.geometry.axes]
        geometry = request.geometry._replace(axes=tuple(axes))
        return request._replace(geometry=geometry, fill=float.fromhex(fill_hex))

    return Operation("input", "weight", make_request, is_forward=True)


def convolve_filled(
    fill, x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros",
    residual=None, activation=None, out=None,
):  # fmt: skip
    """Convolve with `fill` as the padding value on the axes whose mode is "zeros"."""
    operation = _make_operation(float(fill).hex())
    rank = len(w.shape) - 2
    convolution = Convolution(rank, False, stride, padding, dilation, groups, padding_mode)
    operands = (x, w, bias, residual, out)
    return plan_convolution(operation, convolution, operands, activation).run(operands)
