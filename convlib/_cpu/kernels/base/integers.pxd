cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t floor_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """Round toward negative infinity. With `cdivision`, `//` rounds toward zero."""
    return a // b - (a % b < 0)


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline Py_ssize_t absolute_value(Py_ssize_t a) noexcept nogil:
    return -a if a < 0 else a
