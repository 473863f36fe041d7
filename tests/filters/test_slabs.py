"""Wide separable filters on volumes, which run slab by slab."""

import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest

from convlib import ndimage
from convlib._common.cache import clear_cache
from convlib._filters import program, rewrites

from .cases import check_image, make_image_case, scipy


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_random_calls_in_minimal_slabs_match_scipy(seed):
    rng = np.random.default_rng(seed)
    clear_cache()
    with (
        patch.multiple(program, _MAX_VOLUME_HALO_OVERHEAD=0, _MIN_VOLUME_OUTPUTS=0),
        patch.object(rewrites, "_SLAB_BYTES", 0),
        patch.object(rewrites, "_apply_by_slab", wraps=rewrites._apply_by_slab) as apply_by_slab,
    ):
        for name in ["gaussian_filter", "gaussian_filter", "uniform_filter", "sobel"] * 25:
            check_image(make_image_case(rng, name, (3, 3, 4)), rng, use_output_views=True)
    clear_cache()
    assert apply_by_slab.call_count > 30


def test_wide_gaussian_needs_no_full_size_temporary(rng):
    line = rng.integers(0, 60000, (2000, 1, 1), "uint16")
    x = np.broadcast_to(line, (2000, 100, 100))
    output = np.empty(x.shape, "float32")
    tracemalloc.start()
    ndimage.gaussian_filter(x, 10, output=output)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < output.nbytes / 2
    expected = scipy.ndimage.gaussian_filter1d(line, 10, 0, output="float64")
    assert abs(output[:, ::33, ::33] / expected - 1).max() < 1e-7
