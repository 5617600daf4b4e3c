import pytest

from graphkiln.profiling import roofline


@pytest.fixture(autouse=True)
def _brief_probes(monkeypatch):
    monkeypatch.setattr(roofline, "_PROBE_SECONDS", 0)
