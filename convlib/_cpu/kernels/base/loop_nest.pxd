# A convolution as a tiled loop nest, and the arguments of one call. The planner in plan/tiling.py
# fills `LoopNest` and `Dim` by field name.
#
# Every pass is described from `source` to `destination`. The forward pass maps the input to the
# output, and the input gradient maps grad_output to grad_input. The weight gradient reads the input
# as `source` and grad_output as `destination`, and writes `weight`. A complex channel counts as two
# scalar channels.

from ..base.tensors cimport *

# The batch axis or one spatial axis. A position is one iteration of its output loop.
cdef struct Dim:
    # In the forward pass and the weight gradient, output o and tap t read the source at
    # o * stride + t * dilation - pad_before. The input gradient swaps source and destination.
    int axis_index  # index among the axes of the arrays
    Py_ssize_t input_size  # source elements
    Py_ssize_t output_size  # destination elements
    Py_ssize_t taps, stride, dilation, pad_before
    int mode
    Py_ssize_t outputs_per_position  # the stride in an input gradient, otherwise 1
    Py_ssize_t phase_period  # distance between taps that write the same outputs
    # Taps that are `subfilter_period` apart read the patch `subfilter_dilation` positions apart.
    Py_ssize_t subfilter_period, subfilter_dilation
    Py_ssize_t tile_size, tile_count  # outputs per tile, and tiles along the axis
    Py_ssize_t segment_count, segment_length, load_stride  # layout of the patch: see io/loader.pxd
    Py_ssize_t patch_stride  # patch elements between consecutive positions

cdef struct LoopNest:
    bint is_input_gradient, is_weight_gradient
    Dim dims[4]
    bint has_bfloat_pairs  # whether each patch or panel element holds two bfloat16 values
    double fill  # value of constant padding
    int scalars_per_element  # 2 for complex data, otherwise 1
    Py_ssize_t groups, channels, filters  # `channels` (source) and `filters` are per group
    Py_ssize_t group_block, channel_block, filter_block  # sizes of one task's weight block
    Py_ssize_t block_count, tile_count, tile_position_count
    # `max_phase_taps` is the maximum tap count of a phase.
    Py_ssize_t taps, phase_count, max_phase_taps
    bint has_gaps  # whether some outputs receive no tap
    bint is_channels_last  # whether channels are contiguous in the patch
    bint prefetches
    Py_ssize_t split_count, tiles_per_round  # split-K of a weight gradient: see io/partials.pxd
    double cycles  # estimated cost of the whole call

cdef struct ActivationParams:  # mirrors the class in _common/epilogue.py
    int activation_kind
    double slope, low, high

# destination = activation(accumulators + bias + alpha * residual). A weight gradient only adds
# `residual`.
cdef struct Epilogue:
    Tensor bias, residual
    double alpha
    ActivationParams activation

cdef struct ConvParams:
    const LoopNest* loop_nest
    const void* config  # the engine's DenseConfig, StencilConfig or WinogradConfig
    Tensor source, weight, destination
    Epilogue epilogue
