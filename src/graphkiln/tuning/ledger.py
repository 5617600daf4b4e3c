"""What has been measured on each topic, and what that suggests of the candidates not yet tried."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from graphkiln.decisions import Topic
from graphkiln.tuning.bench import Site

# Each doubling of a candidate's rank by the estimate is taken to cost this share of the time.
_RANK_COST = 0.015
# Beyond this a loss says only that the candidate is bad, and nothing more about its words.
_CLIP = 0.25
# How many measurements it takes before a word's own effect outweighs the estimate.
_DOUBT_WITHIN_TOPIC = 1.5
_DOUBT_ACROSS_TOPICS = 3.0
_SWEEPS = 6
# How far a kind of choice is taken to move the time, until some of that kind have been measured.
_USUAL_SPREAD = 0.04


@dataclass
class Ledger:
    """The seconds of each candidate that was tried, or None where it failed.

    A candidate is timed beside the incumbent, and entered as that one's time by their ratio, so
    the machine's drift does not enter.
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
        effects = self._word_effects(sites)
        ranked = {}
        for topic, site in sites.items():
            tried, ranks = self.seconds.get(topic, {}), _rank_costs(site)
            ranked[topic] = sorted(
                (cost + sum(effects[x] * sign for x, sign in _words(topic, site, name)), name)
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
        prior = _DOUBT_ACROSS_TOPICS * _USUAL_SPREAD**2
        measured = {
            kind: math.sqrt((prior + sum(x)) / (_DOUBT_ACROSS_TOPICS + len(x)))
            for kind, x in squares.items()
        }
        return defaultdict(lambda: _USUAL_SPREAD, measured)

    def _word_effects(self, sites: Mapping[Topic, Site]) -> dict[Hashable, float]:
        """Fit, by ridge regression, what each word does to the time beyond the estimate's rank."""
        residuals: list[float] = []
        mentions: dict[tuple[Hashable, str], list[tuple[int, int]]] = defaultdict(list)
        for topic, site in sites.items():
            tried, ranks = self.seconds.get(topic, {}), _rank_costs(site)
            for name, seconds in tried.items():
                if seconds and (base := tried.get(site.taken)) and name in ranks:
                    for word, sign in _words(topic, site, name):
                        mentions[word].append((len(residuals), sign))
                    residuals.append(
                        min(max(math.log(seconds / base), -_CLIP), _CLIP) - ranks[name]
                    )
        effects: dict[Hashable, float] = defaultdict(float)
        for _ in range(_SWEEPS):
            for word, rows in mentions.items():
                doubt = _DOUBT_WITHIN_TOPIC if isinstance(word[0], Topic) else _DOUBT_ACROSS_TOPICS
                pull = sum(residuals[row] * sign for row, sign in rows) - doubt * effects[word]
                step = pull / (len(rows) + doubt)
                effects[word] += step
                for row, sign in rows:
                    residuals[row] -= step * sign
        return effects


def _rank_costs(site: Site) -> dict[str, float]:
    ranked = enumerate(dict.fromkeys(site.candidates), start=1)
    return {name: _RANK_COST * math.log2(rank) for rank, name in ranked}


def _words(topic: Topic, site: Site, candidate: str) -> list[tuple[tuple[Hashable, str], int]]:
    """The words that a candidate adds and drops, each for this topic and for all of its kind."""
    new, old = set(candidate.split()), set(site.taken.split())
    signed = [*((x, 1) for x in sorted(new - old)), *((x, -1) for x in sorted(old - new))]
    return [((scope, word), sign) for word, sign in signed for scope in (topic, topic.kind)]
