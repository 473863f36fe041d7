"""The Python object that carries an engine from a kernel module, through a plan, to its caller."""


cdef class EngineHandle:
    """An `Engine` of one kernel module, with a copy of its configuration. It is immutable."""

    def __init__(self):
        raise TypeError("EngineHandle cannot be instantiated: get one from a kernel module")

    @staticmethod
    cdef EngineHandle wrap(Engine functions, const void* config, Py_ssize_t config_bytes):
        cdef EngineHandle handle = EngineHandle.__new__(EngineHandle)
        handle.functions = functions
        handle.config = (<const char*>config)[:config_bytes] if config_bytes else b""
        return handle
