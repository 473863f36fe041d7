# Conversion of NumPy dtypes to the kernels' `ElementFormat`.

cimport numpy as cnp

from .kernels.base.tensors cimport *


cdef inline ElementFormat get_element_format(cnp.ndarray array) noexcept:
    """The Python layer rejects unsupported dtypes, so an unknown 2-byte dtype is bfloat16."""
    cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(array)
    cdef ElementFormat format
    format.pair_byte_stride, format.is_complex = 0, dtype.kind == b"c"
    format.size = cnp.PyArray_ITEMSIZE(array) >> format.is_complex
    format.is_byteswapped = cnp.PyArray_ISBYTESWAPPED(array)
    cdef int size_log2 = (format.size > 1) + (format.size > 2) + (format.size > 4)
    if dtype.kind == b"b":
        format.kind = BOOL
    elif dtype.kind == b"i" or dtype.kind == b"u":
        format.kind = <ScalarKind>((INT8 if dtype.kind == b"i" else UINT8) + size_log2)
    elif format.size == 2:
        format.kind = FLOAT16 if dtype.type_num == cnp.NPY_FLOAT16 else BFLOAT16
    else:
        format.kind = FLOAT32 if format.size == 4 else FLOAT64
    return format
