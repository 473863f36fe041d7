"""Convolution with long kernels, by overlap-save on `numpy.fft`."""

from ..._fft.segments import Segments
from .costs import choose_segments, estimate_min_cycles
from .kernel import OverlapSave

__all__ = ["OverlapSave", "Segments", "choose_segments", "estimate_min_cycles"]
