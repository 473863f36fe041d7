from collections.abc import Iterable

from torch import Tensor

from .._common.aliases import Array

def as_host_array(tensor: Tensor | None) -> Array: ...
def encode_layouts(tensors: Iterable[Tensor | None]) -> bytes | None: ...
