"""The operator's ``torch.vmap`` rule, which merges the mapped axis into the batch or the groups."""

from typing import Any

import torch
from torch import Tensor

from ._operator import LIBRARY, OPERATOR, call_operator, unpack_arguments
from ._passes import infer_result_spec

_BATCHED_ROLES = ("input", "output", "residual")  # the tensors that may have a batch axis


def _apply_vmap_rule(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    conv_pass, tensors = unpack_arguments(arguments)
    sample_count, convolution = info.batch_size, conv_pass.convolution
    roles = conv_pass.operand_roles
    mapped_axes = dict(zip(roles, in_dims, strict=False))
    operands = {
        role: tensor for role, tensor in zip(roles, tensors, strict=True) if tensor is not None
    }
    stacks = {
        role: tensor.expand(sample_count, *tensor.shape)
        if mapped_axes[role] is None
        else tensor.movedim(mapped_axes[role], 0)
        for role, tensor in operands.items()
    }
    # One sample is validated first, so that error messages show the caller's per-sample shapes.
    samples = {role: stack.new_empty(stack.shape[1:]) for role, stack in stacks.items()}
    shape, _, dtype, _ = infer_result_spec(conv_pass, [samples.get(role) for role in roles])
    if not sample_count:
        return tensors[0].new_empty((0, *shape), dtype=dtype), 0

    lacks_batch = samples[roles[0]].dim() == convolution.rank + 1
    if lacks_batch:
        stacks |= {role: stacks[role].unsqueeze(1) for role in _BATCHED_ROLES if role in stacks}
    merges_into_batch = conv_pass.result_role in _BATCHED_ROLES and all(
        mapped_axes[role] is None or role in _BATCHED_ROLES for role in operands
    )
    merged_operands = dict(operands)
    for role, stack in stacks.items():
        if role in _BATCHED_ROLES and not merges_into_batch:
            merged_operands[role] = stack.transpose(0, 1).flatten(1, 2)
        elif role in _BATCHED_ROLES or not merges_into_batch:
            merged_operands[role] = stack.flatten(0, 1)

    merged_shape = (
        [1, *shape] if lacks_batch and conv_pass.result_role in _BATCHED_ROLES else list(shape)
    )
    merged_axis = int(conv_pass.result_role in _BATCHED_ROLES and not merges_into_batch)
    merged_shape[merged_axis] *= sample_count
    output_size: Any = convolution.output_size
    convolution = convolution._replace(
        groups=convolution.groups * (1 if merges_into_batch else sample_count),
        output_size=output_size and output_size[-convolution.rank :],
    )
    conv_pass = conv_pass._replace(
        convolution=convolution,
        result_shape=conv_pass.result_shape and tuple(merged_shape),
        primal_strides=None,
    )
    result = call_operator(conv_pass, [merged_operands.get(role) for role in roles])
    unflattened = torch.unflatten(
        result, merged_axis, (sample_count, merged_shape[merged_axis] // sample_count)
    )
    return unflattened.movedim(merged_axis, 0).view(sample_count, *shape), 0


torch.library.register_vmap(OPERATOR, _apply_vmap_rule, lib=LIBRARY)
