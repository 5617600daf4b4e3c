"""The search. A build takes many runs' time, so each trial changes many choices at once, in parts
of the model that lie apart, and judges each change by the kernels of its own part.

A round screens a few trials. The changes that looked like wins are then built again, together, and
those that win this second and longer race join the incumbent.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from graphkiln.decisions import Level, Topic
from graphkiln.tuning.bench import Answers, Bench, Build
from graphkiln.tuning.ledger import Ledger
from graphkiln.tuning.race import Ratio, Seconds, Times
from graphkiln.tuning.regions import effects
from graphkiln.tuning.worker import WorkerError

# A smaller gain may come from where a build's pages lie, which no number of rounds evens out.
MARGIN = 0.01
_SCREENS_IN_A_ROUND = 4
_SCREEN_ROUNDS = 7
_CONFIRM_ROUNDS = 15
# A change with less than this share of the best one's promise is not worth compiling yet.
_LEAST_PROMISE = 0.02


@dataclass(frozen=True, order=True)
class Change:
    topic: Topic
    candidate: str


Trial = Sequence[Change]


@dataclass(frozen=True)
class _Verdict:
    own: Ratio
    wake: Ratio
    seconds: float

    @property
    def saving(self) -> float:
        return self.seconds * -math.expm1(self.own.log)


def _expected_gain(loss: float, spread: float) -> float:
    """Only a win counts, so a kind of choice that moves the time little is worth little."""
    z, normal = -(loss + MARGIN) / spread, NormalDist()
    return max(spread * (normal.pdf(z) + z * normal.cdf(z)), 1e-9)


class Search:
    def __init__(self, bench: Bench, ledger: Ledger, start: Build, times: Times) -> None:
        self.bench, self.ledger, self.incumbent = bench, ledger, start
        self.speedup = 1.0
        self.tried: set[Change] = set()
        self.failures: dict[Change, str] = {}
        self._seconds: Seconds = times.typical
        self._hopefuls: dict[Change, float] = {}
        # The nodes that a change turned out to reach, where it ran into another.
        self._reach: dict[Change, frozenset[str]] = {}
        # Halves of trials that failed.
        self._suspects: deque[Trial] = deque()
        # Fewer than all, after some wins have failed together.
        self._most_to_confirm: int | None = None

    def step(self, levels: Collection[Level], seconds_left: float, worst: float = math.inf) -> bool:
        """Run a round, or say that none is left or fits. `worst` is the most expected loss."""
        screen, confirm = (self._cost(x) for x in (_SCREEN_ROUNDS, _CONFIRM_ROUNDS))
        count = int(min((seconds_left - confirm - screen) / screen, _SCREENS_IN_A_ROUND))
        count = max(count, int(not self._hopefuls and seconds_left > screen + confirm))
        count *= self.bench.width
        trials = [self._suspects.popleft() for _ in range(min(count, len(self._suspects)))]
        trials += self._plan(levels, count - len(trials), worst, trials)
        trials = [live for trial in trials if (live := self._on_offer(trial))]
        builds = self.bench.build([self._answers(trial) for trial in trials])
        for verdicts in self._judged(trials, builds, _SCREEN_ROUNDS):
            for change, verdict in verdicts.items():
                if verdict.own.is_faster(1, MARGIN):
                    self._hopefuls[change] = verdict.saving
        if self._hopefuls and seconds_left > confirm:
            self._confirm()
            return True
        return bool(trials or (count and self._suspects))

    def _cost(self, rounds: int) -> float:
        return self.bench.build_seconds + max(self._time(rounds), self.bench.race_seconds(rounds))

    def _time(self, rounds: int) -> float:
        """More rounds are worth having while they cost less than the build did."""
        return self.bench.build_seconds * rounds / _CONFIRM_ROUNDS

    def _plan(
        self, levels: Collection[Level], count: int, worst: float, planned: Sequence[Trial]
    ) -> list[Trial]:
        sites = {x: y for x, y in self.incumbent.sites.items() if x.level in levels}
        busy = {change for trial in (*planned, *self._suspects) for change in trial}
        weights, spreads = self._weights(), self.ledger.spreads()
        promises: dict[Change, float] = {}
        for topic, ranked in self.ledger.untried(sites).items():
            free = [(x, y) for x, y in ranked if x <= worst and Change(topic, y) not in busy]
            done = max(len(self.ledger.seconds.get(topic, ())), 1)
            for tries, (loss, candidate) in enumerate(free[:count] if weights[topic] else (), done):
                hope = _expected_gain(loss, spreads[topic.kind]) / math.sqrt(tries)
                promises[Change(topic, candidate)] = weights[topic] * hope
        trials: list[Trial] = []
        while promises and len(trials) < count:
            least = _LEAST_PROMISE * max(promises.values())
            trials.append(self._apart({x: y for x, y in promises.items() if y >= least}))
            for change in trials[-1]:
                del promises[change]
        return trials

    def _holders(self) -> dict[str, set[int]]:
        holders: dict[str, set[int]] = defaultdict(set)
        for position, kernel in enumerate(self.incumbent.variant.kernels):
            for node in kernel.nodes:
                holders[node].add(position)
        return holders

    def _weights(self) -> dict[Topic, float]:
        """The time of the kernels that each topic shapes."""
        holders = self._holders()
        return {
            topic: float(self._seconds[list({k for x in site.nodes for k in holders[x]})].sum())
            for topic, site in self.incumbent.sites.items()
        }

    def _apart(self, worth: dict[Change, float]) -> list[Change]:
        """The best changes that share no kernel."""
        holders, taken, chosen = self._holders(), set[int | str](), []
        for change in sorted(worth, key=lambda x: -worth[x]):
            nodes = self.incumbent.sites[change.topic].nodes | self._reach.get(change, set())
            claimed = set[int | str](nodes).union(*(holders[node] for node in nodes))
            if taken.isdisjoint(claimed):
                taken |= claimed
                chosen.append(change)
        return chosen

    def _on_offer(self, changes: Iterable[Change]) -> list[Change]:
        """A win may have done away with a question, or with some of its candidates."""
        return [
            x
            for x in changes
            if (site := self.incumbent.sites.get(x.topic))
            if x.candidate in site.candidates and x.candidate != site.taken
        ]

    def _answers(self, changes: Iterable[Change]) -> Answers:
        """What has been measured is held fast, since a default may shift with another choice."""
        held = {topic: self.incumbent.settled(topic) for topic in self.ledger.seconds}
        answers = {**self.incumbent.answers, **{x: y for x, y in held.items() if y is not None}}
        return answers | {change.topic: change.candidate for change in changes}

    def _judged(
        self, trials: Sequence[Trial], builds: Sequence[Build | WorkerError], rounds: int
    ) -> Iterator[dict[Change, _Verdict]]:
        whole = [x for x in builds if not isinstance(x, WorkerError)]
        races = iter(self.bench.races(self.incumbent, whole, rounds, self._time(rounds), False))
        for trial, build in zip(trials, builds, strict=True):
            if isinstance(build, WorkerError):
                yield self._blame(trial, build)
            elif isinstance(raced := next(races), WorkerError):
                yield self._blame(trial, raced)
            else:
                yield self._judge(trial, build, *raced)

    def _judge(
        self, trial: Trial, build: Build, before: Times, after: Times
    ) -> dict[Change, _Verdict]:
        old, self._seconds = self.incumbent, before.typical
        # One change can do away with another's question, as a longer chain does.
        live = [x for x in trial if x.topic in build.sites] or trial[:1]
        where = {x: old.nodes(x.topic) | build.nodes(x.topic) for x in live}
        verdicts = {}
        for change, effect in effects(old.variant.kernels, build.variant.kernels, where).items():
            if effect.is_shared:
                self._reach[change] = self._reach.get(change, frozenset()) | effect.own.nodes
                continue
            own, wake = (
                Ratio.of(after.of(x.new), before.of(x.old)) for x in (effect.own, effect.wake)
            )
            verdicts[change] = _Verdict(own, wake, float(np.median(before.of(effect.own.old))))
            self._enter(change, verdicts[change].seconds, own.log)
        return verdicts

    def _blame(self, trial: Trial, error: WorkerError) -> dict[Change, _Verdict]:
        if len(trial) > 1 and trial[0] in self._hopefuls:
            self._most_to_confirm = len(trial) // 2
        elif len(trial) > 1:
            self._suspects += [trial[::2], trial[1::2]]
        else:
            self._hopefuls.pop(trial[0], None)
            self.failures[trial[0]] = str(error)
            self._enter(trial[0], self._weights()[trial[0].topic], None)
        return {}

    def _enter(self, change: Change, seconds: float, log: float | None) -> None:
        self.tried.add(change)
        taken = self.incumbent.sites[change.topic].taken
        self.ledger.enter(change.topic, taken, seconds, change.candidate, log)

    def _confirm(self) -> None:
        self._hopefuls = {
            x: self._hopefuls[x] for x in self._on_offer(self._hopefuls) if self._still_leads(x)
        }
        trial, self._most_to_confirm = self._apart(self._hopefuls)[: self._most_to_confirm], None
        if not trial:
            return
        (build,) = self.bench.build([self._answers(trial)])
        (verdicts,) = self._judged([trial], [build], _CONFIRM_ROUNDS)
        winners = [x for x, y in verdicts.items() if y.own.is_faster(2, MARGIN) and y.wake.log < 0]
        if winners and len(winners) < len(trial):
            (build,) = self.bench.build([self._answers(winners)])
        try:
            if winners:
                self._adopt(build, sum(verdicts[x].saving for x in winners))
        except WorkerError as error:
            self._blame(winners, error)
            verdicts = {x: y for x, y in verdicts.items() if x not in winners}
        for change in verdicts:
            del self._hopefuls[change]

    def _still_leads(self, change: Change) -> bool:
        """A better candidate may have been adopted since this one was screened."""
        seconds, site = self.ledger.seconds[change.topic], self.incumbent.sites[change.topic]
        return (seconds[change.candidate] or math.inf) < (seconds.get(site.taken) or math.inf)

    def _adopt(self, build: Build | WorkerError, saving: float) -> None:
        """Wins by kernel may still cost more elsewhere."""
        if isinstance(build, WorkerError):
            raise build
        rounds = _SCREEN_ROUNDS
        before, after = self.bench.race(self.incumbent, build, rounds, self._time(rounds) / 2)
        if not after.is_ever_slower(before):
            self.speedup /= max(1 - saving / self._seconds.sum(), 0.1)
            self.incumbent, self._seconds = build, after.typical
