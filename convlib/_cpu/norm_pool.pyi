from collections.abc import Sequence

from .._common.aliases import Array
from .._common.epilogue import ActivationParams
from .runtime.engine_handle import EngineHandle

class NormPoolKernel:
    def __init__(
        self,
        engine: EngineHandle,
        source: Array,
        destination: Array,
        scale: Array | None = None,
        shift: Array | None = None,
        slopes: Array | None = None,
        activation: ActivationParams = ...,
        groups: int = 0,
        epsilon: float = 0,
        axes: Sequence[Sequence[int]] = (),
    ) -> None: ...
    def __call__(self) -> None: ...
