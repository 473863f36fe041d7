"""Long kernels by overlap-save on cuFFT. Nothing is decided on the host."""

from .kernel import plan_overlap_save

__all__ = ["plan_overlap_save"]
