"""The `fill_gaps` example, run as a subprocess."""

import re

from ..test_examples import is_nonblank_image, run_example


def test_fill_gaps_error_is_under_half_a_degree(tmp_path):
    stdout = run_example("fill_gaps", tmp_path / "gaps.png")
    assert float(re.search(r"off by (\S+)", stdout)[1]) < 0.5
    assert is_nonblank_image(tmp_path / "gaps.png")
