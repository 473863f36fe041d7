"""The coefficients of the CPU's cost model, in cycles of a core with two multiply-add units.

``python -m benchmarks.algorithms --fit`` times every algorithm on random layers, and rewrites these
values to minimize the time that the planner's choices lose. The first value of each pair applies to
the forward pass and the input gradient, and the second to the weight gradient.
"""

from types import SimpleNamespace

TABLE = {
    # Copies between an array and a tile buffer.
    "copy_region": (703, 186),  # per region
    "copy_row": (0.0897, 0.395),  # per contiguous row
    "copy_vector": (3.23, 2.47),  # per vector
    "copy_element": (0.619, 0.866),  # per element that is copied singly
    "copy_single_image": (1.82, 1.05),  # per element of one image of a batch-last array
    "copy_transpose": (44.2, 38.7),  # per transposed block of lanes x lanes elements
    "copy_half_transpose": (4.65, 7.52),  # extra, if the dtype has 16 bits
    "copy_run_miss": (3.79, 1.29),  # per contiguous run that misses the caches
    # Packing the weights, or storing their gradient.
    "weights_copy": (37.1, 0),  # per vector that is copied
    "weights_transpose": (35.8, 23.1),  # per vector that is transposed
    "weights_llc_miss": (23.8, 32.8),  # extra per vector
    "weights_phase": (76.3, 105),  # per phase, panel and vector of channels
    "weights_packed_l2_miss": (0.955, 0),  # per vector of weights that were packed beforehand
    # The dense engine. The first four are per vector multiply-add.
    "dense_wide": (0.505, 0.509),  # with a panel of several vectors
    "dense_paired": (0.505, 0.54),  # with channel pairs and a panel of one vector
    "dense_half_paired": (0.365, 0),  # with channel pairs and a panel of half a vector
    "dense_single": (0.581, 0.605),  # with a panel of one vector
    "dense_patch_l2_miss": (0.0977, 0.224),  # extra per broadcast
    "dense_strided_broadcast": (0.024, 0.0413),  # extra per broadcast from a separate cache line
    "dense_strided_l2_miss": (
        0.0176,
        0.0952,
    ),  # per element that is read in place across cache lines
    "dense_weights_l2_miss": (0.579, 0),  # per tile and vector of weights
    "dense_weights_llc_miss": (5.14, 0),  # per tile and vector of weights
    "dense_store": (1.71, 2.27),  # per vector of accumulators
    "dense_partial_store": (4.33, 0),  # extra, if the store covers part of a cache line
    "dense_merge": (0, 1.66),  # per vector of a split-K partial result
    "dense_k_offset": (5.53, 0),  # per entry of the table of reduction offsets
    "dense_panel": (255, 237),  # per tile and panel
    "dense_phase": (121, 91.7),  # per tile, panel and phase
    # Extra costs of the dense engine on bf16x2 words.
    "pairs_product": (0.0186, 0.0188),  # per vector multiply-add
    "pairs_vector": (1.57, 1.77),  # per vector of the source or destination
    # The rewrite `PhasesAsFilters`.
    "phases_call": (5630, 0),  # per call
    "phases_copy": (2.52, 0),  # per scalar of the destination and the weights
    # The stencil engine. The first four are per vector multiply-add.
    "stencil_product": (0.635, 0.687),
    "stencil_stall": (1.32, 1.82),  # extra, with short columns or strips
    "stencil_cache_pressure": (0.276, 0.156),  # extra, if the patch exceeds L1
    "stencil_l2_miss": (0.139, 0.507),  # extra, if the patch exceeds L2
    "stencil_strip": (0.346, 0.936),  # per strip and weight
    "stencil_store": (2.3, 1.8),  # per vector of accumulators
    "stencil_plane": (36, 66.6),  # per tile, phase and filter
    "stencil_tile": (119, 254),  # per task and phase
    "stencil_shuffle": (0.59, 0),  # per output whose phases are interleaved in vectors
    "stencil_phase": (0.163, 0.205),  # per source element that is deinterleaved into phases
    "stencil_scatter": (0.471, 0.747),  # per element that is moved singly
    "stencil_channels_last": (0.0418, 0.0503),  # per channels-last element, with several blocks
    "stencil_pack": (2.44, 3.31),  # per weight
    "stencil_column": (14.2, 0),  # per channel and tap
    "stencil_reduce": (0, 5.45),  # per tile and weight
    "stencil_channel": (0, 45.5),  # per tile, filter and channel
    # The channel stencil engine. The first five are per vector multiply-add.
    "channel_product": (0.54, 0.709),
    "channel_stall": (1.73, 1.13),  # extra, with short columns
    "channel_pointer": (0.703, 0.537),  # extra, for loading a pointer
    "channel_shuffle": (1.03, 0.515),  # extra, for selecting a channel within a group
    "channel_cache_pressure": (0.05, 0.0503),  # extra, with a long reduction
    "channel_store": (3.57, 3.63),  # per vector of accumulators
    "channel_patch_pixel": (1.4, 1.3),  # per entry of the patch's pointer table
    "channel_pack": (18.9, 17.2),  # per vector of weights
    "channel_tile_weights": (1.16, 3.63),  # per tile and vector of weights
    # The Python overhead of rewrites.
    "rewrite_call": (40000, 40000),  # per rewrite
    "rewrite_inner_call": (36500, 57600),  # per call of an inner kernel
    # The rewrite `Cropping`.
    "cropped_weight": (0.609, 0.721),  # per weight that is read through a cropped view
    "cropped_copy": (1.79, 0),  # per weight that is copied from a cropped view
    "cropped_plane": (46.1, 0),  # per channels-first plane of a partition
    # The rewrite `SwapBatchChannels`.
    "swap_batch_llc_miss": (0.457, 0.208),  # per weight
    "swap_batch_scatter": (0.31, 2.19),  # per weight that is accessed out of memory order
    "swap_batch_transpose": (0.489, 0),  # per transposed element of y
    "swap_batch_result": (0.479, 0.0601),  # per element of the result
    "swap_batch_reload": (11.6, 15.6),  # per cache line of x that is read again
    # The rewrite `SwapWgradOperands`.
    "swap_wgrad_reload": (0, 0.206),  # per element of x that is read again and misses L2
    "swap_wgrad_l2_miss": (0, 3.01),  # per weight that is stored singly
    # The rewrite `SwapGradientOperands`.
    "swap_gradient_element": (3.5, 0),  # per element of the operands
    "swap_gradient_scatter": (4, 0),  # per channels-last element of w and x
    "swap_gradient_product": (0.15, 0),  # per vector multiply-add
    # The folds of the rewrite `FoldedColumns`.
    "fold_call": (157000, 0),  # per call
    "fold_region_test": (51.5, 0),  # per region that is tested against a tile
    "fold_region": (161, 0),  # per region that is added
    "fold_row": (7.28, 0),  # per contiguous run
    "fold_vector": (5.95, 0),  # per vector
    "fold_element": (1.22, 0),  # per element that is added singly
    "fold_l2_miss": (0.103, 0),  # per element of the columns
    "fold_row_l2_miss": (0.46, 0),  # per contiguous run of the columns
    "fold_long_reduction": (1.66, 0),  # extra per element, if an output adds more than 512
    "fold_image": (0.25, 0),  # per element of the image
    # The FFT has its own cost model. This coefficient scales its result.
    "fft": (1.49, 1.38),
    # The Winograd engine.
    "winograd_call": (40000, 40000),  # per call
    "winograd_wide": (0.672, 0.716),  # as `dense_wide`
    "winograd_paired": (0.656, 0.787),  # as `dense_paired`
    "winograd_single": (0.798, 0.867),  # as `dense_single`
    "winograd_idle": (0.476, 0),  # per multiply-add in an unused row of a register tile
    "winograd_flush": (4.88, 4.29),  # per vector of accumulators and reduction block
    "winograd_dot": (1.49, 0),  # per vector multiply-add of the dot-product micro-kernel
    "winograd_dot_flush": (6.19, 0),  # per accumulator and reduction block of that kernel
    # Its transforms, per vector, point and axis.
    "winograd_input": (3.12, 2.2),
    "winograd_output": (0.357, 1.21),
    "winograd_filter": (4.41, 5.72),
    # Its reads of transformed weights, per vector.
    "winograd_read": (0.404, 0),  # per tile, if the weights were packed beforehand
    "winograd_read_stall": (0.55, 0),  # per subtile fewer than are needed to hide the read
    "winograd_reload": (4.08, 0),  # per additional tile
    "winograd_weights_llc_miss": (3.55, 0),
    "winograd_cache_pressure": (0.297, 1.88),  # extra, if the transformed weights exceed L2
    # Its other costs.
    "winograd_source_l2_miss": (0.0178, 0.0247),  # extra per vector multiply-add
    "winograd_point": (96.6, 52.9),  # per tile, panel, phase and point
    "winograd_split": (0, 14.8),  # per vector of an additional split-K partial result
    "winograd_load": (3.95, 2.06),  # per source vector
    "winograd_flat_load": (0.34, 0.405),  # per source element, if a row is transformed as one run
    "winograd_store": (12.4, 13.5),  # per destination vector
    "winograd_transpose": (1.92, 1.88),  # per vector of a channels-first array
}
# The index is `is_weight_gradient`.
COEFFICIENTS = [SimpleNamespace(**{name: pair[i] for name, pair in TABLE.items()}) for i in (0, 1)]
