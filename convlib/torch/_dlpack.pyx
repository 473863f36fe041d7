"""Tensor access through DLPack's C exchange API, ten times as fast as Python attribute access."""

cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np
import torch

from ._arrays import to_numpy_dtype

cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject* type, cnp.dtype dtype, int rank, cnp.npy_intp* sizes, cnp.npy_intp* strides,
        void* data, int flags, PyObject* owner,
    )

cnp.import_array()

cdef enum:
    MAX_RANK = 64  # NumPy's limit on the number of axes
    MAX_KEY_WORDS = 64  # capacity of a layout key, in 64-bit words

# These two structs mirror major version 1 of dlpack.h.
cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t rank
    uint8_t type_code
    uint8_t bits
    uint16_t lanes
    int64_t* sizes
    int64_t* strides
    uint64_t byte_offset

cdef struct ExchangeApi:
    uint32_t major
    uint32_t minor
    ExchangeApi* previous_api
    void* unused[3]
    int (*describe)(void* tensor, DLTensor* description) except -1

cdef ExchangeApi* api = <ExchangeApi*>PyCapsule_GetPointer(
    torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api"
)
while api and api.major != 1:
    api = api.previous_api
if not api:
    raise ImportError(f"PyTorch {torch.__version__} lacks version 1 of DLPack's exchange API")

cdef dict dtype_cache = {}


def as_host_array(tensor):
    """Return a writable NumPy view of a strided CPU tensor, or None if `tensor` is None.

    ``tensor.numpy()`` is avoided because it marks the storage as not resizable.
    """
    if tensor is None:
        return None
    cdef DLTensor view
    cdef cnp.npy_intp sizes[MAX_RANK]
    cdef cnp.npy_intp strides[MAX_RANK]
    cdef int axis
    api.describe(<void*>tensor, &view)
    if view.device_type != 1 or view.rank > MAX_RANK:
        raise TypeError(f"NumPy cannot view a tensor of {view.rank} axes on {tensor.device}")
    dtype_key = view.type_code * 256 + view.bits
    cdef cnp.dtype dtype = dtype_cache.get(dtype_key)
    if dtype is None:
        dtype = dtype_cache[dtype_key] = to_numpy_dtype(tensor.dtype)
    if not view.data:
        if tensor.numel():
            raise RuntimeError(f"The storage of a tensor of shape {list(tensor.shape)} was freed")
        return np.empty(tensor.shape, dtype)
    for axis in range(view.rank):
        sizes[axis] = view.sizes[axis]
        strides[axis] = view.strides[axis] * (view.bits // 8)
    Py_INCREF(dtype)
    array = PyArray_NewFromDescr(
        <PyTypeObject*>np.ndarray, dtype, view.rank, sizes, strides,
        view.data + view.byte_offset, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, tensor)
    return array


def encode_layouts(tensors):
    """Encode the devices, dtypes, shapes and strides of `tensors` as bytes. Entries may be None.

    Returns None if the encoding exceeds MAX_KEY_WORDS or DLPack cannot describe a tensor.
    """
    cdef DLTensor view
    cdef int64_t words[MAX_KEY_WORDS]
    cdef int axis, word_count = 0
    for tensor in tensors:
        view = DLTensor(NULL, 0, 0, 0, 0, 0, 0, NULL, NULL, 0)
        if tensor is not None:
            try:
                api.describe(<void*>tensor, &view)
            except (BufferError, RuntimeError):
                return None
        if word_count + 2 + 2 * view.rank > MAX_KEY_WORDS:
            return None
        words[word_count] = <int64_t>view.device_id * 256 + view.device_type
        words[word_count + 1] = (view.rank * 256 + view.type_code) * 256 + view.bits
        word_count += 2
        for axis in range(view.rank):
            words[word_count] = view.sizes[axis]
            words[word_count + 1] = view.strides[axis]
            word_count += 2
    return (<char*>words)[:word_count * sizeof(int64_t)]
