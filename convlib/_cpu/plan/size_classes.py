"""Classes of problems that differ only in batch and spatial sizes, and share one search.

The planner searches on a class's *representative*, which follows from the problem alone. A result
therefore never depends on which member of the class was planned first.
"""

from ..._common.geometry import Axis, Geometry
from ..._common.integers import round_up_to_size_class
from ..._common.problem import Primitive, Problem
from .loops import Loops

# Up to this size, the fastest algorithm depends on the remainder modulo a vector or a subtile.
_MAX_EXACT_SIZE = 32
_MIN_ALIGNED_OUTPUTS = 8  # With fewer outputs, a fraction of a stride is a large part of an axis.
# A search costs about a million cycles, so a smaller call shares it with more sizes. These are
# counts of vector multiply-adds, from which a problem has four classes in an octave, not one, and
# from which it has a class of its own.
_MIN_NARROW_CLASS_VECTORS = 4_000_000
_MIN_EXACT_SEARCH_VECTORS = 50_000_000


def _round_up_size(size: int, classes_per_octave: int) -> int:
    return size if size <= _MAX_EXACT_SIZE else round_up_to_size_class(size, classes_per_octave)


def _make_representative_axis(axis: Axis, primitive: Primitive, classes_per_octave: int) -> Axis:
    size, outputs, taps, stride, dilation, pad_before, mode = axis
    if size <= _MAX_EXACT_SIZE or outputs < _MIN_ALIGNED_OUTPUTS:
        return axis
    if primitive is not Primitive.INPUT_GRADIENT:
        # The size modulo the stride matters only to an input gradient, whose result has that size.
        pad_after = axis.reach - pad_before - size
        size = max(size - (pad_before - pad_after) % stride, 1)
    class_outputs = _round_up_size(outputs, classes_per_octave)
    size += (class_outputs - outputs) * stride
    return Axis(size, class_outputs, taps, stride, dilation, pad_before, mode)


def make_representative(loops: Loops) -> Problem:
    """The problem with the largest output in the class of ``loops.problem``."""
    problem, vector_count = loops.problem, loops.product_count // loops.lanes
    if vector_count >= _MIN_EXACT_SEARCH_VECTORS:
        return problem
    classes_per_octave = 4 if vector_count >= _MIN_NARROW_CLASS_VECTORS else 1
    batch, groups, channels, filters, axes = problem.geometry
    batch = _round_up_size(batch, classes_per_octave)
    class_axes = [
        _make_representative_axis(axis, problem.primitive, classes_per_octave) for axis in axes
    ]
    geometry = Geometry(batch, groups, channels, filters, tuple(class_axes))
    return Problem(problem.primitive, geometry, *problem[2:])
