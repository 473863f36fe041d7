"""The parts of overlap-save that the CPU and the GPU share: segments, blocks and error bounds."""
