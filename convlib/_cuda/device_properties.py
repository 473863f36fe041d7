"""What the planner knows of a GPU."""

from types import ModuleType
from typing import NamedTuple

_MIN_CAPABILITY = 75

# The guaranteed 256 MiB of workspace: packed weights or a weight gradient's slices, another
# pass's slices, and two buffers for the gradient of a padding mode.
WEIGHT_BUDGET_BYTES, SLICE_BUDGET_BYTES, BORDER_BYTES = 112 << 20, 32 << 20, 56 << 20

# Costs are cycles of one multiprocessor. A launch from Python takes about 4 microseconds.
LAUNCH_CYCLES = 6000


class DeviceProperties(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    multiprocessor_count: int
    shared_bytes: int  # the maximum for one block

    @property
    def has_mma(self) -> bool:
        """Whether it has asynchronous copies, and tensor cores for TF32 and bfloat16."""
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def is_data_center(self) -> bool:
        """Whether it is an A100, an H100 or a B200, with fast memory and float64 units."""
        return self.capability in (80, 90, 100)

    @property
    def tensor_slowdown(self) -> int:
        """The cycles of a matrix product over those of `wgmma`, from NVIDIA's data sheets. The
        figure for graphics GPUs lies between the professional ones (4) and GeForce (8)."""
        return 1 if self.has_wgmma else 2 if self.is_data_center else 6

    def estimate_dram_cycles(self, byte_count: float) -> float:
        return byte_count / (15 if self.is_data_center else 4) / self.multiprocessor_count

    def get_fma_lanes(self, scalar_bytes: int) -> int:
        """The multiply-adds of one multiprocessor in a cycle."""
        lanes = 64 if self.capability <= 80 else 128
        return lanes if scalar_bytes == 4 else lanes // 2 if self.is_data_center else 2


def get_device_properties(cupy: ModuleType, index: int) -> DeviceProperties:
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError(
            "convlib's GPU kernels need an NVIDIA GPU, but this CuPy is built for ROCm. "
            "Pass NumPy arrays, as from array.get(), to use the CPU"
        )
    device = cupy.cuda.Device(index)
    capability, attributes = int(device.compute_capability), device.attributes
    if capability < _MIN_CAPABILITY:
        raise RuntimeError(
            f"convlib needs a GPU of compute capability {_MIN_CAPABILITY / 10} (Turing) or newer, "
            f"but GPU {index} has {capability / 10}. Pass NumPy arrays, as from array.get(), "
            "to use the CPU"
        )
    return DeviceProperties(
        capability, attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]
    )
