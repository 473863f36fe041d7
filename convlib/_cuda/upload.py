"""Host arrays that a cached plan needs on the GPU: kernels/upload.cu.

A plan keeps no device memory. Each call makes its own copy on its stream, so other streams, the
eviction of the plan and the replay of a CUDA graph cannot affect it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Annotated, NamedTuple

import numpy as np

from .._common.aliases import Array
from .launch import CompiledLaunch, Launch

_THREAD_COUNT, _WORD_COUNT = 256, 1000  # A kernel's arguments may have 4 KiB.
# A larger array is one transfer, which a CUDA graph cannot capture.
_MAX_LAUNCH_COUNT = 32


class UploadConfig(NamedTuple):
    max_word_count: int = _WORD_COUNT


class UploadParams(NamedTuple):
    first_word: int
    word_count: int
    words: tuple[Annotated[int, "unsigned"], ...]


def plan_upload(
    cupy: ModuleType, compile: Callable[[Launch], CompiledLaunch], array: Array
) -> Callable[[], Array]:
    """`array` is a NumPy array of 32-bit words or wider. Its broadcast axes stay broadcast."""
    compact = array[tuple([slice(None if stride else 1) for stride in array.strides])].copy()
    words = compact.ravel().view(np.uint32)
    starts = range(0, words.size, _WORD_COUNT)
    if len(starts) > _MAX_LAUNCH_COUNT:
        return lambda: cupy.broadcast_to(cupy.asarray(compact), array.shape)
    launches = []
    for start in starts:
        part = words[start : start + _WORD_COUNT].tolist()
        params = UploadParams(start, len(part), (*part, *[0] * (_WORD_COUNT - len(part))))
        launches.append(
            compile(Launch("upload", 4, False, UploadConfig(), params, 1, _THREAD_COUNT))
        )

    def upload_array() -> Array:
        copy = cupy.empty(compact.shape, compact.dtype)
        for launch in launches:
            launch((copy,))
        return copy if compact.shape == array.shape else cupy.broadcast_to(copy, array.shape)

    return upload_array
