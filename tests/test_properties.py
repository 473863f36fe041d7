"""Random geometries, dtypes, views and epilogues against the reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from . import strategies, structured
from .checker import PASSES, check_pass, draw_array
from .guarantees import assert_guarantees


@pytest.mark.parametrize("pass_kind", PASSES)
@given(
    layer_config=strategies.layers(),
    dtype=st.sampled_from(("float32",) * 3 + strategies.FLOATS),
    first_dtype=st.sampled_from((None,) * 18 + strategies.INTEGERS),
    views=st.tuples(*[strategies.views] * 4),
    extras=strategies.extras,
    exact=st.booleans(),
    data=st.data(),
)
def test_matches_reference(
    backend, pass_kind, layer_config, dtype, first_dtype, views, extras, exact, data
):
    algorithms = layer_config.list_algorithms(
        backend, pass_kind, dtype, first_dtype, precision="strict" if exact else "auto"
    )
    with backend.force_algorithm(data.draw(st.sampled_from((None, *algorithms)))):
        options = {"first_dtype": first_dtype, "views": views, "extras": extras, "exact": exact}
        check_pass(backend, layer_config, pass_kind, dtype=dtype, **options)


@pytest.mark.parametrize("pass_kind", PASSES)
@given(
    layer_config=strategies.layers(),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 2**32),
    data=st.data(),
)
def test_structured_data_meets_the_guarantees(backend, pass_kind, layer_config, dtype, seed, data):
    first, second = structured.draw_operands(
        np.random.default_rng(seed), layer_config, pass_kind, dtype
    )
    with backend.force_algorithm(
        data.draw(st.sampled_from(layer_config.list_algorithms(backend, pass_kind, dtype)[::-1]))
    ):
        assert_guarantees(
            layer_config,
            pass_kind,
            first,
            second,
            layer_config.run(backend, pass_kind, first, second),
        )


@given(layer_config=strategies.layers(), dtype=st.sampled_from(["float64", "complex128"]))
def test_gradients_are_adjoints(backend, layer_config, dtype):
    rng = np.random.default_rng(1)
    x, w, y = (draw_array(rng, shape, dtype) for shape in layer_config.get_shapes("forward"))
    forward = layer_config.run(backend, "forward", x, w)
    by_output = np.vdot(y, forward)
    by_input = np.vdot(layer_config.run(backend, "input", y, w), x)
    by_weight = np.vdot(layer_config.run(backend, "weight", x, y), w)
    bound = 1e-13 * (np.linalg.norm(y) * np.linalg.norm(forward) + 1)
    assert abs(by_input - by_output) <= bound
    assert abs((by_weight.conj() if layer_config.transposed else by_weight) - by_output) <= bound
