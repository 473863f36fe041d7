from collections.abc import Callable
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

def map_on_threads(
    function: Callable[[_Item], _Result], items: list[_Item], thread_count: int
) -> list[_Result]: ...
