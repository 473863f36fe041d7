import pytest

from ..backends import (
    EMULATED,
    EMULATED_AMPERE,
    EMULATED_TURING,
    REAL_GPU,
    REAL_GPU_WITH_MMA,
    EmulatedBackend,
)
from .host_cupy import H100


def _make_backend_fixture(*backends):
    @pytest.fixture(params=backends, ids=lambda backend: backend.name)
    def fixture(request):
        with request.param.activate():
            yield request.param

    return fixture


gpu = _make_backend_fixture(EMULATED, REAL_GPU)
tensor_cores = _make_backend_fixture(EMULATED, EMULATED_AMPERE, REAL_GPU, REAL_GPU_WITH_MMA)
any_generation = _make_backend_fixture(EMULATED, EMULATED_TURING, REAL_GPU)
full_size_gpu = _make_backend_fixture(EmulatedBackend("emulated_h100", H100), REAL_GPU)
emulated = _make_backend_fixture(EMULATED)
real_gpu = _make_backend_fixture(REAL_GPU)
