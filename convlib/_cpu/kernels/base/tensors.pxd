# Descriptors of arrays and of rectangular regions. A byte stride addresses a caller's array, and an
# element stride addresses a buffer of scalars.

cdef enum:
    # The axes of every tensor and tile. The batch is a spatial axis with one tap.
    BATCH = 0
    DEPTH = 1
    HEIGHT = 2
    WIDTH = 3
    CHANNEL = 4

cdef enum ScalarKind:
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, BFLOAT16_PAIR, BOOL
    INT8, INT16, INT32, INT64
    UINT8, UINT16, UINT32, UINT64

cdef struct ElementFormat:
    ScalarKind kind  # of one scalar: the real or imaginary part if `is_complex`
    int size  # bytes per scalar
    bint is_byteswapped
    bint is_complex
    Py_ssize_t pair_byte_stride  # from the first value of a BFLOAT16_PAIR to the second

cdef struct Tensor:
    char* data  # NULL for an absent operand
    Py_ssize_t byte_stride[5]
    ElementFormat format
    # If nonzero, each run of `phases` elements along WIDTH is addressed as that many channels: see
    # the phases_as_filters rewrite.
    Py_ssize_t phases
    Py_ssize_t phase_byte_stride

# One axis of a copy between a buffer and an array.
cdef struct StridedAxis:
    Py_ssize_t count
    Py_ssize_t element_stride  # in the buffer
    Py_ssize_t byte_stride  # in the array

cdef struct Region:
    StridedAxis axes[5]
