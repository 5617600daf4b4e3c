"""Real builds, workers, checks and banks, under times that a script gives."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from graphkiln.tuning.bench import Bench
from graphkiln.tuning.ledger import Ledger
from graphkiln.tuning.race import Times


@dataclass
class Script:
    """One topic of each bank is searched, and its second candidate takes `factor` of the time."""

    factor: float = 0.5
    # What the last race finds instead, if anything.
    last_factor: float | None = None
    after_race: object = None
    topics: dict = field(default_factory=dict)
    races: int = 0

    def narrowed(self, sites):
        for topic in sorted(sites):
            if topic.key.startswith(("chain", "vectors")):
                self.topics.setdefault(topic.level, topic)
        chosen = (x for x in self.topics.values() if x in sites)
        return {x: replace(sites[x], candidates=sites[x].candidates[:2]) for x in chosen}

    def times(self, build, measured, factor):
        sites = self.narrowed(build.sites).values()
        changed = [x.nodes for x in sites if x.taken == x.candidates[1]]
        costs = [
            sum(1e-3 * factor ** sum(node in nodes for nodes in changed) for node in kernel.nodes)
            for kernel in build.variant.kernels
        ]
        seconds = (measured.kernels > 0) * np.array(costs)
        return Times(seconds, seconds.sum(axis=2))


@pytest.fixture
def script(monkeypatch, tmp_path):
    script, race, calibrate, untried = Script(), Bench._race, Bench.calibrate, Ledger.untried

    def scripted_race(bench, old, new, rounds, seconds, unobserved):
        measured = race(bench, old, new, 1, 0, unobserved)
        script.races += 1
        if script.after_race:
            script.after_race()
        factor = (unobserved and script.last_factor) or script.factor
        return [script.times(*pair, factor) for pair in zip((old, new), measured, strict=True)]

    def scripted_calibrate(bench, build, workloads):
        return script.times(build, calibrate(bench, build, workloads), script.factor)

    monkeypatch.setattr(Bench, "_race", scripted_race)
    monkeypatch.setattr(Bench, "calibrate", scripted_calibrate)
    monkeypatch.setattr(Ledger, "untried", lambda x, sites: untried(x, script.narrowed(sites)))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("GRAPHKILN_THREADS", "1")
    return script
