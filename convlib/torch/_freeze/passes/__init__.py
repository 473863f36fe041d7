"""Graph rewrites. Each pass mutates the graph, and preserves its results up to rounding."""

from .batches import split_batches
from .constants import fold_constants, remove_attention_masks
from .epilogue import fuse_epilogues, hoist_activations
from .inputs import fuse_inputs, fuse_packed_padding
from .layouts import relax_layouts, sink_permutes
from .lowering import (
    lower_average_pools,
    lower_batch_norms,
    lower_layers,
    pack_layers,
    set_output_strides,
)
from .norm_pool import lower_gates, lower_norms_and_pools
from .simplify import expand_norms, fuse_silu, merge_duplicates, remove_identities

# These passes run once, while the sizes are symbolic.
PASSES = (
    relax_layouts,
    remove_identities,
    merge_duplicates,
    fuse_silu,
    expand_norms,
    lower_batch_norms,
    lower_layers,
    sink_permutes,
    hoist_activations,
    fuse_epilogues,
    lower_norms_and_pools,
    lower_gates,
    lower_average_pools,
    fuse_epilogues,
    fuse_inputs,
)

# These passes run for each new signature, on packed layers. None of them changes a weight.
SPECIALIZED_PASSES = (
    fold_constants,
    remove_attention_masks,
    remove_identities,
    lower_norms_and_pools,
    fuse_packed_padding,
)

__all__ = ["PASSES", "SPECIALIZED_PASSES", "pack_layers", "set_output_strides", "split_batches"]
