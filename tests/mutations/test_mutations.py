import pytest

from tests.fuzz.trial import Finding
from tests.mutations.__main__ import outcomes


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 1000), marks=pytest.mark.full)], ids=str
)
def test_a_damaged_file_gives_a_result_or_a_refusal(seeds):
    found = dict(outcomes(seeds))
    assert {seed: x for seed, x in found.items() if isinstance(x, Finding)} == {}
    assert {"ran", "refused"} <= set(found.values())
