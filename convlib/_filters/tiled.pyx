"""The compiled entry point of the engine in `_cpu/kernels/separable`."""

cimport numpy as cnp

from .._cpu.formats cimport get_element_format
from .._cpu.kernels.separable.program cimport *
from .._cpu.runtime.engine_handle cimport EngineHandle
from .._cpu.runtime.scheduler cimport RUN, ResourceRequirements, query_workspace, run_engine

cnp.import_array()

group_size, max_column_taps, max_term_count = GROUP_SIZE, MAX_COLUMN_TAPS, MAX_TERM_COUNT
difference_tap_count = DIFFERENCE
stage_kinds = {"from_ring": FROM_RING, "across": ACROSS, "along": ALONG, "block_sums": BLOCK_SUMS}
combinations = {"sum": SUM, "magnitude": MAGNITUDE, "ratio": RATIO}


cdef class TiledFilter:
    """A `Program` with its weights, for arrays of the shapes and strides that it describes."""

    cdef Program program
    cdef ResourceRequirements requirements
    cdef EngineHandle engine
    cdef tuple owners  # the objects that own the memory that `program` points to

    def __init__(self, tables, cnp.ndarray weights not None, double fill, double divisor):
        cdef cnp.ndarray batch, stages, columns
        engine, self.program.layout, batch, stages, columns = tables
        self.engine = <EngineHandle?>engine
        self.owners = tables, weights
        self.program.batch = <BatchAxis*>cnp.PyArray_DATA(batch)
        self.program.stages = <FilterStage*>cnp.PyArray_DATA(stages)
        self.program.columns = <TapColumn*>cnp.PyArray_DATA(columns)
        self.program.batch_rank, self.program.stage_count = len(batch), len(stages)
        self.program.weights = cnp.PyArray_DATA(weights)
        self.program.fill, self.program.divisor = fill, divisor
        self.requirements = query_workspace(&self.engine.functions, &self.program)

    def __call__(self, cnp.ndarray source not None, cnp.ndarray destination not None):
        cdef Program params = self.program
        params.source, params.source_format = cnp.PyArray_BYTES(source), get_element_format(source)
        params.destination = cnp.PyArray_BYTES(destination)
        params.destination_format = get_element_format(destination)
        run_engine(&self.engine.functions, &params, self.requirements, RUN, None, None)
