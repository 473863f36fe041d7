"""The engines: header-only Cython modules, which module.pyx gathers."""
