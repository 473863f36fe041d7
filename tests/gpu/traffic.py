"""Counts the global memory accesses of emulated kernels."""

from collections import defaultdict

import numpy as np

from ..backends import EMULATED, EmulatedBackend
from .emulator import HostKernel


class TrafficBackend(EmulatedBackend):
    """`moved_bytes[kernel][is_write, access_bytes]` is the total byte count of such accesses."""

    def __init__(self):
        self.moved_bytes = totals = defaultdict(lambda: np.zeros((2, 17), int))

        class CountingKernel(HostKernel):
            def __call__(self, *arguments):
                super().__call__(*arguments)
                totals[self.name] += self.moved_bytes

        super().__init__("counted", EMULATED.cupy.properties, kernel=CountingKernel)
