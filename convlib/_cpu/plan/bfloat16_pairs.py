"""Problems for the bfloat16 dot-product instruction, which adds two products to each lane.

Two bfloat16 values of one reduction form a 32-bit `bf16x2` word, so the dense engine runs a problem
with half the reduction size. A word holds two channels, or two images in a weight gradient.
"""

from ..._common.problem import Primitive, Problem

_PAIRED_FIELDS = {
    Primitive.FORWARD: "group_inputs",
    Primitive.INPUT_GRADIENT: "group_outputs",
    Primitive.WEIGHT_GRADIENT: "batch",
}


def make_paired_problem(problem: Problem) -> Problem | None:
    """`problem` counted in `bf16x2` words, or None if the instruction cannot compute it.

    The instruction flushes subnormal numbers to zero, which ``precision="strict"`` forbids.
    """
    if problem.operand_dtype != "bfloat16" or problem.precision == "strict" or problem.fill:
        return None
    field = _PAIRED_FIELDS[problem.primitive]
    pair_count, remainder = divmod(getattr(problem.geometry, field), 2)
    if remainder:
        return None
    return problem._replace(geometry=problem.geometry._replace(**{field: pair_count}))
