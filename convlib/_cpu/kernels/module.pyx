"""A kernel module: the engines, and the constants that plans need.

The build compiles this source once for each instruction set and scalar type.

Loops over vectors are written ``for i from 0 <= i < n by LANES`` throughout, since ``range``
compiles to C only with a literal step.
"""

from ..runtime.engine cimport Engine
from ..runtime.engine_handle cimport EngineHandle
from .base.accumulation cimport MAX_REDUCTION_BLOCKS, REDUCTION_BLOCK_SIZE
from .bias_gradient.reduction cimport make_bias_gradient_engine
from .dense.forward cimport make_dense_engine
from .dense.state cimport DenseConfig
from .dense.weight_gradient cimport make_dense_wgrad_engine
from .im2col.fold cimport make_fold_engine
from .im2col.gather cimport make_gather_engine
from .micro.gemm cimport PANEL_VECTORS
from .micro.strips cimport MAX_STRIP_ROWS
from .micro.toom_cook cimport get_interpolation_point
from .norm_pool.norms cimport make_norm_engine, run_group_norm, run_layer_norm, run_mean, run_scale
from .norm_pool.pooling cimport make_pooling_engine
from .separable.column_sums cimport BLOCK_VECTORS
from .separable.forward cimport make_separable_engine
from .simd.vectors cimport *
from .stencil.forward cimport make_stencil_engine
from .stencil.state cimport StencilConfig
from .stencil.weight_gradient cimport make_stencil_wgrad_engine
from .winograd.domain cimport WinogradConfig
from .winograd.forward cimport make_winograd_engine
from .winograd.weight_gradient cimport make_winograd_wgrad_engine


cdef EngineHandle wrap_engine(Engine engine):
    """Wrap an engine that has no configuration."""
    return EngineHandle.wrap(engine, NULL, 0)


def make_dense_handle(DenseConfig config, bint is_weight_gradient):
    cdef Engine engine = make_dense_wgrad_engine() if is_weight_gradient else make_dense_engine()
    return EngineHandle.wrap(engine, &config, sizeof(config))


def make_winograd_handle(WinogradConfig config, bint is_weight_gradient):
    cdef Engine engine = (
        make_winograd_wgrad_engine() if is_weight_gradient else make_winograd_engine()
    )
    return EngineHandle.wrap(engine, &config, sizeof(config))


def make_stencil_handle(StencilConfig config, bint is_weight_gradient):
    cdef Engine engine = (
        make_stencil_wgrad_engine() if is_weight_gradient else make_stencil_engine()
    )
    return EngineHandle.wrap(engine, &config, sizeof(config))


gather, fold = wrap_engine(make_gather_engine()), wrap_engine(make_fold_engine())
bias_gradient = wrap_engine(make_bias_gradient_engine())
norm_pool = {
    "scale": wrap_engine(make_norm_engine(run_scale)),
    "mean": wrap_engine(make_norm_engine(run_mean)),
    "group_norm": wrap_engine(make_norm_engine(run_group_norm)),
    "layer_norm": wrap_engine(make_norm_engine(run_layer_norm)),
    "max_pool": wrap_engine(make_pooling_engine()),
}
separable, block_lanes = wrap_engine(make_separable_engine()), BLOCK_VECTORS * LANES
lanes, panel_vectors, max_strip_rows = LANES, PANEL_VECTORS, MAX_STRIP_ROWS
has_lane_permute = HAS_LANE_PERMUTE
reduction_block_size, max_reduction_blocks = REDUCTION_BLOCK_SIZE, MAX_REDUCTION_BLOCKS
# The nonzero Winograd interpolation points for each transform size. Each is used with both signs.
interpolation_points = {
    size: tuple([get_interpolation_point(size, index) for index in range((size - 1) // 2)])
    for size in (4, 5, 6, 8)
}
