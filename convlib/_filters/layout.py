"""The axes of a filter's arrays, sorted by stride and merged where possible."""

from collections.abc import Sequence
from typing import NamedTuple

from .._common.aliases import Shape
from .._common.geometry import UNIT_AXIS, Axis


class FilterDim(NamedTuple):
    """One filtered axis, or adjacent unfiltered axes that can be viewed as one."""

    axis: Axis = UNIT_AXIS
    axis_indices: Shape = ()  # the axes of the arrays that this one comprises
    byte_strides: Shape = (0, 0)  # one for each array

    @property
    def is_filtered(self) -> bool:
        size, outputs, taps, stride, dilation, pad_before, _ = self.axis
        return taps != 1 or (outputs, stride, dilation, pad_before) != (size, 1, 1, 0)

    def is_contiguous_with(self, inner: "FilterDim") -> bool:
        """Whether, in every array, this axis's stride is the stride of `inner` times its size."""
        return self.byte_strides == tuple(
            [byte_stride * inner.axis.size for byte_stride in inner.byte_strides]
        )


def sort_and_merge_axes(axes: Sequence[Axis], *strides: Shape) -> list[FilterDim]:
    """Returns the axes from outermost to innermost, by the last array's byte `strides`. Unfiltered
    axes of size 1 are dropped."""
    dims: list[FilterDim] = []
    byte_strides = list(zip(*strides, strict=True))
    for axis_index in sorted(range(len(axes)), key=lambda a: -abs(strides[-1][a])):
        dim = FilterDim(axes[axis_index], (axis_index,), byte_strides[axis_index])
        if not dim.is_filtered:
            if dim.axis.size == 1:
                continue
            if dims and not dims[-1].is_filtered and dims[-1].is_contiguous_with(dim):
                outer = dims.pop()
                size = outer.axis.size * dim.axis.size
                dim = FilterDim(
                    Axis(size, size), (*outer.axis_indices, axis_index), dim.byte_strides
                )
        dims.append(dim)
    return dims
