from typing import Any

from .._common.aliases import Array, Shape
from .._cpu.runtime.engine_handle import EngineHandle
from .tiles import AxisRoles

difference_tap_count: int
group_size: int
max_column_taps: int
max_term_count: int
stage_kinds: dict[str, int]
combinations: dict[str, int]

class ClassProgram:
    nbytes: int
    def __init__(
        self,
        engine: EngineHandle,
        layout: dict[str, Any],
        stages: Array,
        columns: Array,
        tile_multiples: Shape,
        output_cycles: float,
    ) -> None: ...

class TiledFilter:
    def __init__(
        self,
        class_program: ClassProgram,
        roles: AxisRoles,
        weights: Array,
        fill: float,
        divisor: float,
    ) -> None: ...
    def __call__(self, source: Array, destination: Array) -> None: ...
