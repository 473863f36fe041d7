"""The launches that a call would make on a GPU, from the real plan. No kernel runs."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

import convlib

from ..backends import EmulatedBackend
from .host_cupy import DeviceArray, HostPlan


class _UncompiledKernel:
    def __init__(self, code, name, options):
        pass


class Recorder(EmulatedBackend):
    """While it is active, it records convlib's launches in `launches`. `cupy_launch_count` counts
    CuPy's own kernels and cuFFT transforms."""

    def __init__(self, properties):
        super().__init__("recording", properties, kernel=_UncompiledKernel)
        self.cupy.empty = lambda shape, dtype: self.put(np.empty(shape, dtype))  # Never accessed.
        self.launches, self.cupy_launch_count = [], 0

    def _make_recording_launch(self, launch, kernel, params):
        assert launch.shared_bytes <= kernel.max_dynamic_shared_size_bytes
        return lambda *arguments: self.launches.append(launch)

    @contextmanager
    def activate(self):
        def launch(*arguments):
            self.cupy_launch_count += 1

        def compute(array, ufunc, method, *inputs, out=None):
            self.cupy_launch_count += 1
            return out[0] if out else self.allocate(array.shape, array.dtype)

        with (
            super().activate(),
            patch("convlib._cuda.CompiledLaunch", self._make_recording_launch),
            patch.multiple(DeviceArray, __setitem__=launch, __array_ufunc__=compute),
            patch.object(HostPlan, "fft", launch),
        ):
            yield self

    def allocate(self, shape, dtype, is_channels_last=False):
        if not is_channels_last:
            return self.cupy.empty(shape, dtype)
        return np.moveaxis(self.cupy.empty((shape[0], *shape[2:], shape[1]), dtype), -1, 1)

    def launch_pass(self, layer_config, pass_kind, dtype, is_channels_last=False, **options):
        """Call one pass of `layer_config`, and return its plan."""
        arrays = [
            self.allocate(shape, dtype, is_channels_last)
            for shape in layer_config.get_shapes(pass_kind)[:2]
        ]
        function, arguments, options = layer_config.make_call(pass_kind, *arrays, **options)
        function(*arguments, **options)
        return convlib.explain(function, *arguments, **options)
