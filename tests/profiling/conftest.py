import pytest

from graphkiln.profiling.rooflines import gpu_roofline, roofline
from tests.cuda.standin import gpu, machine  # noqa: F401


@pytest.fixture(autouse=True)
def _brief_probes(monkeypatch):
    monkeypatch.setattr(roofline, "_PROBE_SECONDS", 0)
    for name, value in {"_SIDE": 32, "_STREAMED_BYTES": 4096, "_TRIES": 1}.items():
        monkeypatch.setattr(gpu_roofline, name, value)
