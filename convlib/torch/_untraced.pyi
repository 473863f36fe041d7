from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

def disable_tracing(function: Callable[..., _Result]) -> Callable[..., _Result]: ...
