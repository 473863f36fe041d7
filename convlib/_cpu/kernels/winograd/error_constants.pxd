# Cython declarations of error_constants.h.

cdef extern from "_cpu/kernels/winograd/error_constants.h" nogil:
    const double LOCAL_TOLERANCE, NONNEGATIVE_TOLERANCE
    const double MAX_OUTPUT_WEIGHT, CORRELATION_GROWTH, MIN_CORRELATION_FACTOR, DIRECT_RANGE_RATIO
    enum:
        MIN_CORRELATED_COUNT, SIGN_RUN_LENGTH, FIXED_POINT_BITS, UNDERFLOW_MARGIN_BITS
        LOWER_BOUND_SAMPLES
