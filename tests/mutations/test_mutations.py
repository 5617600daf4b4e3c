import resource

import pytest

from graphkiln.frontends.common.contract import Contract
from tests.fuzz.trial import Finding
from tests.mutations.__main__ import outcomes
from tests.mutations.trials import attempt


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 1000), marks=pytest.mark.full)], ids=str
)
def test_a_damaged_file_gives_a_result_or_a_refusal(seeds):
    found = dict(outcomes(seeds))
    assert {seed: x for seed, x in found.items() if isinstance(x, Finding)} == {}
    assert {"ran", "refused"} <= set(found.values())


def test_an_internal_error_is_a_finding(monkeypatch):
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(Contract, "call", lambda *_: {}["planted"])
    found = [attempt(seed, (), import_only=True) for seed in range(0, 80, 4)]
    assert {x.kind for x in found if isinstance(x, Finding)} == {"internal error"}
