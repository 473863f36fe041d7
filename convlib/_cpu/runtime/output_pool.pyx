"""A caching allocator for output arrays. It reuses a bounded amount of freed memory, because the
page faults of new memory can take longer than the layer that fills it."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t

import numpy as np

from .engine cimport CACHE_LINE_BYTES, IS_SANITIZED

cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject* type, cnp.dtype dtype, int rank, cnp.npy_intp* sizes, cnp.npy_intp* strides,
        void* data, int flags, PyObject* owner,
    )

cnp.import_array()

cdef Py_ssize_t MAX_POOL_BYTES = 0 if IS_SANITIZED else 128 << 20
cdef Py_ssize_t MAX_POOL_BLOCKS = 64
cdef Py_ssize_t MIN_POOLED_BYTES = 128 << 10  # malloc itself reuses smaller blocks.
cdef Py_ssize_t MAX_IDLE_ALLOCATIONS = 1000  # A block that is idle for more allocations is freed.
cdef Py_ssize_t MIN_ALIGNED_BYTES = 16 << 10


@cython.final
cdef class BlockPool:
    cdef list idle_blocks  # of (block, `allocation_count` at its release), the oldest first
    cdef Py_ssize_t idle_bytes, allocation_count
    cdef set recent_sizes

    def __cinit__(self):
        self.idle_blocks, self.recent_sizes = [], set()

    cdef cnp.ndarray remove_block(self, Py_ssize_t index):
        cdef cnp.ndarray block = self.idle_blocks.pop(index)[0]
        self.idle_bytes -= cnp.PyArray_DIM(block, 0)
        return block

    @cython.critical_section
    cdef cnp.ndarray acquire_block(self, Py_ssize_t size):
        """Remove and return an idle block of `size` to 9/8 `size` bytes, or return None."""
        cdef Py_ssize_t index, block_bytes
        self.allocation_count += 1
        if (
            self.idle_blocks
            and self.idle_blocks[0][1] + MAX_IDLE_ALLOCATIONS < self.allocation_count
        ):
            self.remove_block(0)
        for index in range(len(self.idle_blocks) - 1, -1, -1):
            block_bytes = cnp.PyArray_DIM(<cnp.ndarray>self.idle_blocks[index][0], 0)
            if size <= block_bytes <= size + size // 8:
                return self.remove_block(index)
        return None

    @cython.critical_section
    cdef bint record_size(self, Py_ssize_t size) except -1:
        """Record a request for `size` bytes, and return whether it repeats a recent one."""
        cdef bint is_repeated = size in self.recent_sizes
        if len(self.recent_sizes) > 4 * MAX_POOL_BLOCKS:
            self.recent_sizes.clear()
        self.recent_sizes.add(size)
        return is_repeated

    @cython.critical_section
    cdef int release_block(self, cnp.ndarray block) except -1:
        self.idle_blocks.append((block, self.allocation_count))
        self.idle_bytes += cnp.PyArray_DIM(block, 0)
        while self.idle_bytes > MAX_POOL_BYTES or len(self.idle_blocks) > MAX_POOL_BLOCKS:
            self.remove_block(0)
        return 0


cdef BlockPool pool = BlockPool()


@cython.no_gc
cdef class PooledBuffer:
    """The `base` of an output array. Deallocating it returns its block to the pool."""

    cdef cnp.ndarray block
    cdef BlockPool pool  # None if the block is to be freed

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        """NumPy sets an array's `writeable` flag only if its base exports a writable buffer."""
        PyBuffer_FillInfo(
            buffer, self, cnp.PyArray_DATA(self.block), cnp.PyArray_DIM(self.block, 0), False, flags
        )

    def __dealloc__(self):
        if self.pool is not None:
            self.pool.release_block(self.block)


cdef PooledBuffer acquire_buffer(Py_ssize_t size):
    """A new block joins the pool only if `size`, in bytes, was requested recently."""
    cdef PooledBuffer pooled = PooledBuffer.__new__(PooledBuffer)
    cdef bint is_pooled = MIN_POOLED_BYTES <= size <= MAX_POOL_BYTES
    pooled.block = pool.acquire_block(size) if is_pooled else None
    if pooled.block is None:
        pooled.block = np.empty(size, np.uint8)
        is_pooled = is_pooled and pool.record_size(size)
    pooled.pool = pool if is_pooled else None
    return pooled


def reset_pool():
    """Replace the pool with an empty one. It is for tests, and is not thread-safe."""
    global pool
    pool = BlockPool()


cpdef check_addressable(tuple shape, cnp.dtype dtype):
    """Raise a `MemoryError` unless the array's size and strides fit in a C integer."""
    cdef double byte_count = dtype.itemsize
    for size in shape:
        byte_count *= max(<double>size, 1)
    if byte_count > 2.0**62:
        raise MemoryError(f"Unable to allocate an array of shape {shape} and dtype {dtype}")


def empty(tuple shape, cnp.dtype dtype, bint channels_last):
    """Return an uninitialized array. From MIN_ALIGNED_BYTES, it is aligned to a cache line, which
    halves the cost of its stores."""
    cdef cnp.npy_intp sizes[64]
    cdef cnp.npy_intp strides[64]
    cdef int i, axis, rank = len(shape)
    cdef Py_ssize_t size = dtype.itemsize
    cdef cnp.ndarray result
    cdef PooledBuffer pooled
    check_addressable(shape, dtype)
    for i in range(rank - 1, -1, -1):
        axis = i if not channels_last or i == 0 else 1 if i == rank - 1 else i + 1
        sizes[axis] = shape[axis]
        strides[axis] = size
        size *= max(sizes[axis], 1)
    if size < MIN_ALIGNED_BYTES or 0 in shape:
        Py_INCREF(dtype)
        return PyArray_NewFromDescr(
            <PyTypeObject*>np.ndarray, dtype, rank, sizes, strides, NULL, 0, NULL
        )
    try:
        pooled = acquire_buffer(size + CACHE_LINE_BYTES)
    except MemoryError:
        raise MemoryError(
            f"Unable to allocate {size:,} bytes for an array of shape {shape} and dtype {dtype}"
        ) from None
    cdef char* start = cnp.PyArray_BYTES(pooled.block)
    Py_INCREF(dtype)
    result = PyArray_NewFromDescr(
        <PyTypeObject*>np.ndarray, dtype, rank, sizes, strides,
        start + -<uintptr_t>start % CACHE_LINE_BYTES, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(result, pooled)
    return result
