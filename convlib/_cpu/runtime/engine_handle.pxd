from .engine cimport Engine


cdef class EngineHandle:
    cdef Engine functions
    cdef bytes config  # the engine's configuration struct, which holds no pointers; may be empty

    @staticmethod
    cdef EngineHandle wrap(Engine functions, const void* config, Py_ssize_t config_bytes)
