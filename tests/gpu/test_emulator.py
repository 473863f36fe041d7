"""The emulator can fail: it detects faults that are injected into the kernels' source."""

import re

import pytest

from ..backends import EMULATED, EmulatedBackend
from ..checker import check_pass, make_layer
from .emulator import HostKernel

CASE = make_layer((2, 72, 13, 19), (40, 72, 3, 3), padding=1)
WRONG_RESULT = "wrong result"

# The kernel, the code and its replacement, and the expected message.
FAULTS = {
    "a wrong tap": ("gemm", "(skew + get_tap_offset", "(skew + 1 + get_tap_offset", WRONG_RESULT),
    "no wait for the patch": ("gemm", "patches.wait_until_full();", "", ""),
    "no wait for the weights": ("gemm", "weights.wait_until_full();", "", "result|deadlock"),
    "no wait for an empty stage": (
        "gemm", "wait_barrier(get_empty_barrier(), parity ^ 1);", "", ""
    ),
    "no release of a stage": ("gemm", "patches.release();", "patches.advance();", "deadlock"),
    "no wait for the products": ("gemm", "wait_for_warpgroup_products();", "", "not waited for"),
    "no wgmma fence": ("gemm", "begin_warpgroup_products();", "", "wgmma.fence"),
    "no wait for copies": ("gemm", "wait_for_copies();", "", "copies in flight"),
    "no proxy fence": ("gemm_weight_gradient", "fence_async_proxy();", "", "proxy fence"),
    "a read past the end": (
        "direct", "unsigned(index) < unsigned(size)", "unsigned(index) <= unsigned(size)",
        "outside the",
    ),
    "a short register array": (
        "direct", "MAX_ROW_LENGTH = 160", "MAX_ROW_LENGTH = 2", "register array"
    ),
}  # fmt: skip


def make_faulty_backend(kernel, correct_code, faulty_code):
    class FaultyKernel(HostKernel):
        def __init__(self, code, name, options):
            if name == kernel:
                if code.count(correct_code) != 1:
                    raise LookupError(f"{name} does not contain {correct_code!r} exactly once")
                code = code.replace(correct_code, faulty_code)
            super().__init__(code, name, options)

    return EmulatedBackend("faulty", EMULATED.cupy.properties, kernel=FaultyKernel)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_detected(fault):
    kernel, correct_code, faulty_code, message = FAULTS[fault]
    algorithm = "dense" if kernel.startswith("gemm") else "stencil"
    pass_kind = "weight" if kernel.endswith("gradient") else "forward"
    faulty = make_faulty_backend(kernel, correct_code, faulty_code)
    with (
        faulty.activate(),
        faulty.force_algorithm(algorithm),
        pytest.raises(AssertionError) as failure,
    ):
        check_pass(faulty, CASE, pass_kind)
    is_inaccurate = failure.traceback[-1].name == "assert_accurate"
    assert re.search(message, WRONG_RESULT if is_inaccurate else str(failure.value))
    with EMULATED.activate(), EMULATED.force_algorithm(algorithm):
        check_pass(EMULATED, CASE, pass_kind)
