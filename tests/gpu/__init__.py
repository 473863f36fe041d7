"""Tests of the GPU kernels: compiled by NVRTC, run on the host, and run on a real GPU."""
