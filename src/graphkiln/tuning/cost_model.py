"""The tuner's learned cost model: the times measured so far, and predictions for the rest."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from graphkiln.decisions import Topic
from graphkiln.tuning.measurer import Site

# Each doubling of a candidate's rank by the estimate is taken to cost this share of the time.
_RANK_COST = 0.015
# Log ratios are clipped to this, so that one very bad candidate does not dominate the fit.
_CLIP = 0.25
# Ridge penalties: how many measurements it takes for a feature to outweigh the static estimate.
_RIDGE_WITHIN_TOPIC = 1.5
_RIDGE_ACROSS_TOPICS = 3.0
_COORDINATE_DESCENT_SWEEPS = 6
# How far a kind of choice is taken to move the time, until some of that kind have been measured.
_PRIOR_SPREAD = 0.04


@dataclass
class CostModel:
    """The seconds of each candidate that was tried, or None where it failed.

    A candidate is timed beside the incumbent, and stored as their ratio times the incumbent's first
    time, which cancels the machine's drift.
    """

    seconds: dict[Topic, dict[str, float | None]] = field(default_factory=dict)

    def enter(
        self, topic: Topic, incumbent: str, seconds: float, candidate: str, log: float | None
    ) -> None:
        known = self.seconds.setdefault(topic, {})
        known[incumbent] = base = known.get(incumbent) or max(seconds, 1e-9)
        known[candidate] = None if log is None else base * math.exp(log)

    def untried(self, sites: Mapping[Topic, Site]) -> dict[Topic, list[tuple[float, str]]]:
        """Each with the logarithm of its expected time over the incumbent's, best first."""
        weights = self._fit(sites)
        ranked = {}
        for topic, site in sites.items():
            tried, ranks = self.seconds.get(topic, {}), _rank_costs(site)
            ranked[topic] = sorted(
                (cost + sum(weights[x] * sign for x, sign in _features(topic, site, name)), name)
                for name, cost in ranks.items()
                if name != site.taken and name not in tried
            )
        return ranked

    def spreads(self) -> Mapping[str, float]:
        """For each kind of choice, about how much its candidates differ in time."""
        squares: dict[str, list[float]] = defaultdict(list)
        for topic, tried in self.seconds.items():
            times = [x for x in tried.values() if x]
            squares[topic.kind] += (
                min(abs(math.log(x / times[0])), _CLIP / 2) ** 2 for x in times[1:]
            )
        prior = _RIDGE_ACROSS_TOPICS * _PRIOR_SPREAD**2
        measured = {
            kind: math.sqrt((prior + sum(x)) / (_RIDGE_ACROSS_TOPICS + len(x)))
            for kind, x in squares.items()
        }
        return defaultdict(lambda: _PRIOR_SPREAD, measured)

    def _fit(self, sites: Mapping[Topic, Site]) -> dict[Hashable, float]:
        """Fit, by ridge regression, each feature's effect on the time beyond its estimate."""
        residuals: list[float] = []
        columns: dict[tuple[Hashable, str], list[tuple[int, int]]] = defaultdict(list)
        for topic, site in sites.items():
            tried, ranks = self.seconds.get(topic, {}), _rank_costs(site)
            for name, seconds in tried.items():
                if seconds and (base := tried.get(site.taken)) and name in ranks:
                    for feature, sign in _features(topic, site, name):
                        columns[feature].append((len(residuals), sign))
                    clipped = min(max(math.log(seconds / base), -_CLIP), _CLIP)
                    residuals.append(clipped - ranks[name])
        weights: dict[Hashable, float] = defaultdict(float)
        for _ in range(_COORDINATE_DESCENT_SWEEPS):
            for feature, rows in columns.items():
                is_own = isinstance(feature[0], Topic)
                penalty = _RIDGE_WITHIN_TOPIC if is_own else _RIDGE_ACROSS_TOPICS
                pull = sum(residuals[row] * sign for row, sign in rows)
                step = (pull - penalty * weights[feature]) / (len(rows) + penalty)
                weights[feature] += step
                for row, sign in rows:
                    residuals[row] -= step * sign
        return weights


def _rank_costs(site: Site) -> dict[str, float]:
    ranked = enumerate(dict.fromkeys(site.candidates), start=1)
    return {name: _RANK_COST * math.log2(rank) for rank, name in ranked}


def _features(topic: Topic, site: Site, candidate: str) -> list[tuple[tuple[Hashable, str], int]]:
    """The `name=value` words that a candidate adds (+1) or drops (-1), by topic and by kind."""
    new, old = set(candidate.split()), set(site.taken.split())
    signed = [*((x, 1) for x in sorted(new - old)), *((x, -1) for x in sorted(old - new))]
    return [((scope, feature), sign) for feature, sign in signed for scope in (topic, topic.kind)]
