"""A sample of the differential test campaign."""

import pytest

from .. import campaign


@pytest.mark.parametrize("start", range(0, 1000, 250))
def test_campaign_passes_and_covers_every_algorithm(start):
    counts = campaign.run_campaign(range(start, start + 250))
    assert counts["invalid"]
    assert {name[0] for name in counts if isinstance(name, tuple)} == set(campaign.ALGORITHMS)


def test_non_negativity_holds_in_windows_without_minus_infinity():
    """This call has a -inf among positive inputs and a peaked filter, which few seeds produce."""
    campaign.run_campaign([37404])
