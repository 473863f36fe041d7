"""The key under which a call is cached."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.string cimport memcpy

import sys

cnp.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

cdef enum:
    KEY_WORDS = 192

cdef struct Key:
    Py_ssize_t words[KEY_WORDS]
    int word_count

cdef enum Tag:  # Each value in a key follows its tag, so no two calls share a key.
    NONE_TAG
    FALSE_TAG
    TRUE_TAG
    INT_TAG
    FLOAT_TAG
    TEXT_TAG
    SEQUENCE_TAG
    ARRAY_TAG
    CUPY_TAG


cdef inline bint push_word(Key* key, Py_ssize_t word) noexcept:
    if key.word_count == KEY_WORDS:
        return False
    key.words[key.word_count] = word
    key.word_count += 1
    return True


cdef bint push_cupy_array(Key* key, object value) except -1:
    """An unaligned or byte-swapped array has no key, since each call must copy it."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(value, getattr(cupy, "ndarray", ())):
        return False
    cdef cnp.dtype dtype = value.dtype
    cdef tuple sizes = value.shape, strides = value.strides
    data = value.data
    cdef Py_ssize_t a, stride, offsets = data.ptr, rank = len(sizes)
    if not (
        push_word(key, CUPY_TAG)
        and push_word(key, data.device_id)
        and push_word(key, dtype.type_num * 128 + rank)
    ):
        return False
    for a in range(rank):
        stride = strides[a]
        offsets |= stride
        if not (push_word(key, sizes[a]) and push_word(key, stride)):
            return False
    return dtype.byteorder != b">" and not offsets & (dtype.itemsize - 1)


cdef bint push_array(Key* key, object value) except -1:
    if value is None:
        return push_word(key, NONE_TAG)
    if not cnp.PyArray_CheckExact(value):
        return push_cupy_array(key, value)
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef int a, rank = cnp.PyArray_NDIM(array)
    cdef Py_ssize_t traits = cnp.PyArray_TYPE(array) * 2 + cnp.PyArray_ISBYTESWAPPED(array)
    traits = (traits * 2 + (cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE != 0)) * 128 + rank
    if not (push_word(key, ARRAY_TAG) and push_word(key, traits)):
        return False
    for a in range(rank):
        if not (
            push_word(key, cnp.PyArray_DIM(array, a))
            and push_word(key, cnp.PyArray_STRIDE(array, a))
        ):
            return False
    return True


cdef inline bint push_integer(Key* key, object value) except -1:
    cdef int overflow = 0
    cdef Py_ssize_t word = PyLong_AsLongLongAndOverflow(value, &overflow)
    return not overflow and push_word(key, INT_TAG) and push_word(key, word)


cdef bint push_option(Key* key, object value) except -1:
    cdef const char* text
    cdef Py_ssize_t length, start, word
    cdef double number
    if value is None:
        return push_word(key, NONE_TAG)
    if value is False or value is True:
        return push_word(key, TRUE_TAG if value is True else FALSE_TAG)
    if type(value) is int:
        return push_integer(key, value)
    if type(value) is str and PyUnicode_IS_ASCII(value):
        text = PyUnicode_AsUTF8AndSize(value, &length)
        if not (push_word(key, TEXT_TAG) and push_word(key, length)):
            return False
        for start in range(0, length, 8):
            word = 0
            memcpy(&word, text + start, min(length - start, 8))
            if not push_word(key, word):
                return False
        return True
    if isinstance(value, (tuple, list)):
        length = len(value)
        if not (push_word(key, SEQUENCE_TAG) and push_word(key, length)):
            return False
        for item in value:
            if not push_option(key, item):
                return False
        return True
    # These subtype tests are the slowest, so they come last.
    if isinstance(value, cnp.integer):
        return push_integer(key, value)
    if not isinstance(value, (float, cnp.floating)):
        return False
    number = value
    memcpy(&word, &number, sizeof(word))
    start = <Py_ssize_t>Py_TYPE(value)
    return push_word(key, FLOAT_TAG) and push_word(key, start) and push_word(key, word)


def make_call_key(object function, tuple arrays, object options):
    """A key that two calls share only if they pass the same checks and get the same plan.

    `function` must live as long as the key. The result is None unless the arrays are base NumPy
    or CuPy arrays or None, and the options are numbers, booleans, strings, None or their sequences.
    A tuple of the options is not a valid key, because 1.0 and True compare equal to 1.
    """
    cdef Key key
    key.word_count = 0
    push_word(&key, <Py_ssize_t><void*>function)
    for array in arrays:
        if not push_array(&key, array):
            return None
    if not push_option(&key, options):
        return None
    return (<char*>key.words)[:key.word_count * sizeof(Py_ssize_t)]
