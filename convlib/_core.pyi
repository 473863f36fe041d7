from types import ModuleType

from ._common.aliases import Array, Shape
from ._common.device import Packed
from ._common.epilogue import Epilogue
from ._common.geometry import Axis
from ._cpu.plan.tiling import Tiling

def get_window_workspace_bytes(module: ModuleType) -> int: ...
def gather_or_fold(
    module: ModuleType,
    image: Array,
    windows: Array,
    axes: tuple[Axis, ...],
    fill: bytes | None,
    origin: Shape,
    add: bool,
    workspace: Array | None,
) -> None: ...

class CpuKernel:
    tiling: Tiling
    algorithm: str
    workspace_bytes: int
    reserved_bytes: int
    nbytes: int
    excess_bytes: int
    packing: str
    def __init__(self, tiling: Tiling, phases: int = 0, pairs: bool = False) -> None: ...
    def pack(self, weight: Array) -> Packed: ...
    def run(
        self,
        first: Array,
        second: Array,
        out: Array,
        epilogue: Epilogue,
        workspace: Array | None = None,
    ) -> None: ...
    def try_run(
        self,
        first: Array,
        second: Array,
        out: Array,
        epilogue: Epilogue,
        workspace: Array | None = None,
    ) -> bool: ...
