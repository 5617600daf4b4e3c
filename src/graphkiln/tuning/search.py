"""The search. Compiling takes far longer than running, so each trial changes many choices at once,
in kernels that do not overlap, and judges each change by the times of its own kernels.

A round screens a few trials. The promising changes are then built again, together, and those that
win this second and longer race join the incumbent, which is the best build so far.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from graphkiln.decisions import Level, Topic
from graphkiln.measurement.regions import effects
from graphkiln.measurement.timing import Ratio, Seconds
from graphkiln.tuning.cost_model import CostModel
from graphkiln.tuning.measurer import Answers, Build, Measurer
from graphkiln.tuning.race import Times
from graphkiln.workers import WorkerError

# A smaller gain may come from where a build's pages lie, which no number of rounds evens out.
MARGIN = 0.01
_SCREENS_IN_A_ROUND = 4
_SCREEN_ROUNDS = 7
_CONFIRM_ROUNDS = 15
# A change with less than this share of the top priority is not worth compiling yet.
_MIN_PRIORITY = 0.02


@dataclass(frozen=True, order=True)
class Change:
    topic: Topic
    candidate: str


Trial = Sequence[Change]


@dataclass(frozen=True)
class _Result:
    own: Ratio
    with_consumers: Ratio
    seconds: float

    @property
    def saving(self) -> float:
        return self.seconds * -math.expm1(self.own.log)


def _expected_improvement(loss: float, spread: float) -> float:
    """As in Bayesian optimisation, for a predicted loss with this standard deviation."""
    z, normal = -(loss + MARGIN) / spread, NormalDist()
    return max(spread * (normal.pdf(z) + z * normal.cdf(z)), 1e-9)


class Search:
    def __init__(
        self, measurer: Measurer, cost_model: CostModel, start: Build, times: Times
    ) -> None:
        self.measurer, self.cost_model, self.incumbent = measurer, cost_model, start
        self.speedup = 1.0
        self.tried: set[Change] = set()
        self.failures: dict[Change, str] = {}
        self._seconds: Seconds = times.typical
        self._promising: dict[Change, float] = {}
        # The nodes that a change was found to affect, when it overlapped another in a trial.
        self._reach: dict[Change, frozenset[str]] = {}
        # Halves of trials that failed.
        self._to_bisect: deque[Trial] = deque()
        # A limit on the next confirmation, set when confirming several wins at once has failed.
        self._most_to_confirm: int | None = None

    def step(self, levels: Collection[Level], seconds_left: float, worst: float = math.inf) -> bool:
        """Run a round. Returns False if no candidate is left, or there is no time for one.

        Candidates that are predicted to lose more than the share `worst` are skipped.
        """
        screen, confirm = (self._cost(x) for x in (_SCREEN_ROUNDS, _CONFIRM_ROUNDS))
        count = int(min((seconds_left - confirm - screen) / screen, _SCREENS_IN_A_ROUND))
        count = max(count, int(not self._promising and seconds_left > screen + confirm))
        count *= self.measurer.parallel_races
        trials = [self._to_bisect.popleft() for _ in range(min(count, len(self._to_bisect)))]
        trials += self._plan(levels, count - len(trials), worst, trials)
        trials = [live for trial in trials if (live := self._still_valid(trial))]
        builds = self.measurer.build([self._answers(trial) for trial in trials])
        for results in self._evaluate_all(trials, builds, _SCREEN_ROUNDS):
            for change, result in results.items():
                if result.own.is_faster(1, MARGIN):
                    self._promising[change] = result.saving
        if self._promising and seconds_left > confirm:
            self._confirm()
            return True
        return bool(trials or (count and self._to_bisect))

    def _cost(self, rounds: int) -> float:
        return self.measurer.build_seconds + max(
            self._race_seconds(rounds), self.measurer.race_seconds(rounds)
        )

    def _race_seconds(self, rounds: int) -> float:
        """More rounds are worth having while they cost less than the build did."""
        return self.measurer.build_seconds * rounds / _CONFIRM_ROUNDS

    def _plan(
        self, levels: Collection[Level], count: int, worst: float, planned: Sequence[Trial]
    ) -> list[Trial]:
        sites = {x: y for x, y in self.incumbent.sites.items() if x.level in levels}
        busy = {change for trial in (*planned, *self._to_bisect) for change in trial}
        weights, spreads = self._weights(), self.cost_model.spreads()
        priorities: dict[Change, float] = {}
        for topic, ranked in self.cost_model.untried(sites).items():
            free = [(x, y) for x, y in ranked if x <= worst and Change(topic, y) not in busy]
            done = max(len(self.cost_model.seconds.get(topic, ())), 1)
            for tries, (loss, candidate) in enumerate(free[:count] if weights[topic] else (), done):
                improvement = _expected_improvement(loss, spreads[topic.kind]) / math.sqrt(tries)
                priorities[Change(topic, candidate)] = weights[topic] * improvement
        trials: list[Trial] = []
        while priorities and len(trials) < count:
            least = _MIN_PRIORITY * max(priorities.values())
            trials.append(self._disjoint({x: y for x, y in priorities.items() if y >= least}))
            for change in trials[-1]:
                del priorities[change]
        return trials

    def _kernels_by_node(self) -> dict[str, set[int]]:
        kernels_of: dict[str, set[int]] = defaultdict(set)
        for position, kernel in enumerate(self.incumbent.variant.kernels):
            for node in kernel.nodes:
                kernels_of[node].add(position)
        return kernels_of

    def _weights(self) -> dict[Topic, float]:
        """The time of the kernels that each topic shapes."""
        kernels_of = self._kernels_by_node()
        return {
            topic: float(self._seconds[list({k for x in site.nodes for k in kernels_of[x]})].sum())
            for topic, site in self.incumbent.sites.items()
        }

    def _disjoint(self, worth: dict[Change, float]) -> list[Change]:
        """The best changes that share no kernel."""
        kernels_of, taken, chosen = self._kernels_by_node(), set[int | str](), []
        for change in sorted(worth, key=lambda x: -worth[x]):
            nodes = self.incumbent.sites[change.topic].nodes | self._reach.get(change, set())
            claimed = set[int | str](nodes).union(*(kernels_of[node] for node in nodes))
            if taken.isdisjoint(claimed):
                taken |= claimed
                chosen.append(change)
        return chosen

    def _still_valid(self, changes: Iterable[Change]) -> list[Change]:
        """A win may have done away with a question, or with some of its candidates."""
        return [
            x
            for x in changes
            if (site := self.incumbent.sites.get(x.topic))
            if x.candidate in site.candidates and x.candidate != site.taken
        ]

    def _answers(self, changes: Iterable[Change]) -> Answers:
        """Measured choices are pinned, since a default may shift with another choice."""
        held = {topic: self.incumbent.settled(topic) for topic in self.cost_model.seconds}
        answers = {**self.incumbent.answers, **{x: y for x, y in held.items() if y is not None}}
        return answers | {change.topic: change.candidate for change in changes}

    def _evaluate_all(
        self, trials: Sequence[Trial], builds: Sequence[Build | WorkerError], rounds: int
    ) -> Iterator[dict[Change, _Result]]:
        whole = [x for x in builds if not isinstance(x, WorkerError)]
        races = iter(
            self.measurer.races(
                self.incumbent, whole, rounds, self._race_seconds(rounds), end_to_end=False
            )
        )
        for trial, build in zip(trials, builds, strict=True):
            if isinstance(build, WorkerError):
                yield self._handle_failure(trial, build)
            elif isinstance(raced := next(races), WorkerError):
                yield self._handle_failure(trial, raced)
            else:
                yield self._evaluate(trial, build, *raced)

    def _evaluate(
        self, trial: Trial, build: Build, before: Times, after: Times
    ) -> dict[Change, _Result]:
        old, self._seconds = self.incumbent, before.typical
        # One change can do away with another's question, as a longer chain does.
        live = [x for x in trial if x.topic in build.sites] or trial[:1]
        where = {x: old.nodes(x.topic) | build.nodes(x.topic) for x in live}
        results = {}
        for change, effect in effects(old.variant.kernels, build.variant.kernels, where).items():
            if effect.is_shared:
                self._reach[change] = self._reach.get(change, frozenset()) | effect.own.nodes
                continue
            own, with_consumers = (
                Ratio.of(after.of(x.new), before.of(x.old))
                for x in (effect.own, effect.with_consumers)
            )
            results[change] = _Result(
                own, with_consumers, float(np.median(before.of(effect.own.old)))
            )
            self._enter(change, results[change].seconds, own.log)
        return results

    def _handle_failure(self, trial: Trial, error: WorkerError) -> dict[Change, _Result]:
        if len(trial) > 1 and trial[0] in self._promising:
            self._most_to_confirm = len(trial) // 2
        elif len(trial) > 1:
            self._to_bisect += [trial[::2], trial[1::2]]
        else:
            self._promising.pop(trial[0], None)
            self.failures[trial[0]] = str(error)
            self._enter(trial[0], self._weights()[trial[0].topic], None)
        return {}

    def _enter(self, change: Change, seconds: float, log: float | None) -> None:
        self.tried.add(change)
        taken = self.incumbent.sites[change.topic].taken
        self.cost_model.enter(change.topic, taken, seconds, change.candidate, log)

    def _confirm(self) -> None:
        self._promising = {
            x: self._promising[x]
            for x in self._still_valid(self._promising)
            if self._still_leads(x)
        }
        trial = self._disjoint(self._promising)[: self._most_to_confirm]
        self._most_to_confirm = None
        if not trial:
            return
        (build,) = self.measurer.build([self._answers(trial)])
        (results,) = self._evaluate_all([trial], [build], _CONFIRM_ROUNDS)
        winners = [
            x for x, y in results.items() if y.own.is_faster(2, MARGIN) and y.with_consumers.log < 0
        ]
        if winners and len(winners) < len(trial):
            (build,) = self.measurer.build([self._answers(winners)])
        try:
            if winners:
                self._adopt(build, sum(results[x].saving for x in winners))
        except WorkerError as error:
            self._handle_failure(winners, error)
            results = {x: y for x, y in results.items() if x not in winners}
        for change in results:
            del self._promising[change]

    def _still_leads(self, change: Change) -> bool:
        """A better candidate may have been adopted since this one was screened."""
        seconds, site = self.cost_model.seconds[change.topic], self.incumbent.sites[change.topic]
        return (seconds[change.candidate] or math.inf) < (seconds.get(site.taken) or math.inf)

    def _adopt(self, build: Build | WorkerError, saving: float) -> None:
        """Accept a build unless the whole model is slower, despite its kernels' wins."""
        if isinstance(build, WorkerError):
            raise build
        rounds = _SCREEN_ROUNDS
        before, after = self.measurer.race(
            self.incumbent, build, rounds, self._race_seconds(rounds) / 2
        )
        if not after.is_ever_slower(before):
            self.speedup /= max(1 - saving / self._seconds.sum(), 0.1)
            self.incumbent, self._seconds = build, after.typical
