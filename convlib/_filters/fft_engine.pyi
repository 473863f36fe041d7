from collections.abc import Sequence

from .._common.aliases import Array
from .._cpu.runtime.engine_handle import EngineHandle
from .fft_plan import ConvolvedAxis, FftTables

class FftConvolution:
    def __init__(
        self,
        engine: EngineHandle,
        axes: Sequence[ConvolvedAxis],
        byte_strides: Sequence[Sequence[int]],
        batch_axes: Array,
        tables: FftTables,
        is_tile_shared: bool,
    ) -> None: ...
    def __call__(
        self, input: Array, weight: Array, output: Array, quantum: float, min_output: float
    ) -> None: ...

def compute_statistics(engine: EngineHandle, array: Array) -> tuple[float, float, float, float]: ...
