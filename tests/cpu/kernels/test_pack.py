"""Tests that packed weights can be reused across calls."""

import numpy as np
import pytest

from convlib._common.epilogue import IDENTITY_EPILOGUE
from convlib._common.geometry import Axis, Geometry
from convlib._common.problem import Primitive, Problem
from convlib._cpu.device import CPU


@pytest.mark.parametrize("primitive", [Primitive.FORWARD, Primitive.INPUT_GRADIENT])
@pytest.mark.parametrize("size", [8, 60])
@pytest.mark.parametrize("algorithm", ["dense", "stencil", "channel_stencil", "winograd"])
def test_run_with_packed_weights_ignores_the_original_array(cpu, rng, algorithm, size, primitive):
    channels = (40, 1, 1) if algorithm == "channel_stencil" else (2, 24, 40)
    geometry = Geometry(2, *channels, (Axis(size, size // 2, 5, 2, 1, 2),) * 2)
    shapes = [geometry.input_shape, geometry.output_shape][:: -1 if primitive else 1]
    problem = Problem(primitive, geometry, np.dtype("float32"), "auto", False, False)
    kernel = CPU.plan(problem._replace(algorithm=algorithm, is_packed=True))
    assert kernel.algorithm == algorithm
    weight = rng.standard_normal(geometry.weight_shape, "float32")
    packed = kernel.pack(weight)
    for _ in range(2):
        source = rng.standard_normal(shapes[0], "float32")
        expected, actual = np.empty((2, *shapes[1]), "float32")
        kernel.run(source, weight, expected, IDENTITY_EPILOGUE)
        kernel.run(
            source, packed._replace(weight=np.full_like(weight, np.nan)), actual, IDENTITY_EPILOGUE
        )
        assert actual.tobytes() == expected.tobytes()
