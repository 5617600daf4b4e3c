"""The search, on a measurer whose kernels have known costs and whose builds take no time."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from graphkiln.decisions import LEVELS, Topic
from graphkiln.measurement.regions import effects
from graphkiln.runtime.format.manifest import KernelInfo
from graphkiln.tuning.cost_model import CostModel
from graphkiln.tuning.measurer import Build, Site
from graphkiln.tuning.race import Times
from graphkiln.tuning.search import Change, Search
from graphkiln.workers import WorkerError

CANDIDATES = tuple(f"tile={x} rows={y}" for x in "ab" for y in range(3))


def topic(layer):
    return Topic("operator", f"layer {layer}")


def kernel(nodes, config=""):
    return KernelInfo("k", tuple(nodes), config, "default", 0, 0, 0)


class Simulated:
    """A row of layers. With `chains`, a layer may take the next one into its kernel."""

    build_seconds = parallel_races = 1

    def __init__(self, cost, layers=8, noise=0.01, chains=False, fails=lambda configs, step: False):
        self.cost, self.layers, self.noise, self.chains, self.fails = (
            cost,
            layers,
            noise,
            chains,
            fails,
        )
        self.draw, self.builds = np.random.default_rng(0), []

    def build(self, trials):
        self.builds += trials
        return [self._build(answers) for answers in trials]

    def _build(self, answers):
        sites, kernels, layer = {}, [], 0

        def ask(about, candidates, nodes):
            sites[about] = Site(candidates, answers.get(about, candidates[0]), frozenset(nodes))
            return sites[about].taken

        while layer < self.layers:
            chain, names = Topic("subgraph", f"chain {layer}"), [str(layer)]
            if self.chains and layer + 1 < self.layers and ask(chain, ("1", "2"), names) == "2":
                names.append(str(layer + 1))
            kernels.append(kernel(names, ";".join(ask(topic(x), CANDIDATES, [x]) for x in names)))
            layer += len(names)
        if self.fails([x.config for x in kernels], "build"):
            return WorkerError("failed")
        taken = {x: frozenset([site.taken]) for x, site in sites.items()}
        return Build(answers, SimpleNamespace(kernels=kernels), sites, taken)

    def race_seconds(self, rounds):
        return 0

    def race(self, old, new, rounds, seconds):
        if self.fails([x.config for x in new.variant.kernels], "race"):
            raise WorkerError("crashed")
        drift = np.exp(self.draw.normal(0, 0.2, (rounds, 1, 1)))
        return self.times(old, drift), self.times(new, drift)

    def races(self, old, builds, rounds, seconds, end_to_end):
        for new in builds:
            try:
                yield self.race(old, new, rounds, seconds)
            except WorkerError as error:
                yield error

    def times(self, build, drift):
        kernels = build.variant.kernels
        costs = [self.cost(x, kernels[k - 1] if k else None) for k, x in enumerate(kernels)]
        seconds = (
            costs * drift * np.exp(self.draw.normal(0, self.noise, (len(drift), 1, len(costs))))
        )
        return Times(seconds, seconds.sum(axis=2))


def searched(measurer, steps=100, cost_model=None, levels=LEVELS):
    (start,) = measurer.build([{}])
    search = Search(
        measurer, cost_model or CostModel(), start, measurer.times(start, np.ones((1, 1, 1)))
    )
    for _ in range(steps):
        if not search.step(levels, math.inf):
            break
    else:
        assert steps < 100, "the search does not end"
    return search


def configs(search):
    return [x.config for x in search.incumbent.variant.kernels]


def one_best_each(x, _):
    return 0.8 if x.config == CANDIDATES[int(x.nodes[0]) % len(CANDIDATES)] else 1


BEST = [CANDIDATES[k % len(CANDIDATES)] for k in range(8)]


def test_each_layer_finds_its_best_in_far_fewer_builds_than_candidates():
    measurer = Simulated(one_best_each)
    search = searched(measurer)
    assert configs(search) == BEST
    assert len(search.tried) == 8 * 5 > 3 * len(measurer.builds)
    assert search.speedup == pytest.approx(7.6 / 6.4, rel=0.15)


def test_the_first_trial_follows_the_estimate_and_spares_what_takes_no_time():
    measurer = Simulated(lambda x, _: 1 if x.nodes < ("2",) else 1e-4)
    searched(measurer, steps=1)
    assert measurer.builds[1] == {topic(0): CANDIDATES[1], topic(1): CANDIDATES[1]}


def test_noise_does_not_displace_a_better_incumbent():
    measurer = Simulated(
        lambda x, _: 1 if x.config == CANDIDATES[0] else 1.03, layers=30, noise=0.05
    )
    assert set(configs(searched(measurer))) == {CANDIDATES[0]}


@pytest.mark.parametrize("failing", ["build", "race"])
def test_a_failure_costs_that_candidate_only(failing):
    bad = CANDIDATES[2]
    measurer = Simulated(one_best_each, fails=lambda x, step: step == failing and x[5] == bad)
    search = searched(measurer)
    assert list(search.failures) == [Change(topic(5), bad)]
    assert search.cost_model.seconds[topic(5)][bad] is None
    assert configs(search) == BEST


def test_wins_that_fail_together_are_not_both_taken():
    measurer = Simulated(one_best_each, fails=lambda x, _: (x[1], x[4]) == (BEST[1], BEST[4]))
    found = configs(searched(measurer))
    assert sum(x != y for x, y in zip(found, BEST, strict=True)) == 1


def test_a_win_that_costs_the_next_kernel_more_is_refused():
    def cost(x, before):
        own = 0.9 if (x.nodes, x.config) == (("0",), CANDIDATES[1]) else 1
        return own * (1.3 if before and before.config == CANDIDATES[1] else 1)

    assert configs(searched(Simulated(cost, layers=2, noise=0.001)))[0] == CANDIDATES[0]


def test_chains_that_overlap_are_judged_apart():
    def cost(x, _):
        return {("1", "2"): 1.5, ("5", "6"): 1.5}.get(x.nodes, 1 if len(x.nodes) == 1 else 2.4)

    search = searched(Simulated(cost, chains=True), levels=["subgraph"])
    assert [x.nodes for x in search.incumbent.variant.kernels if x.nodes[1:]] == [
        ("1", "2"),
        ("5", "6"),
    ]
    assert {x.topic.level for x in search.tried} == {"subgraph"}


def test_what_the_cost_model_holds_is_not_tried_again():
    first = searched(Simulated(lambda *_: 1, noise=0), steps=1)
    second = searched(Simulated(lambda *_: 1, noise=0), cost_model=first.cost_model)
    assert first.tried.isdisjoint(second.tried)
    assert len(first.tried | second.tried) == 8 * 5 > len(second.tried) > 0


def test_a_word_that_wins_elsewhere_is_tried_sooner():
    sites = {topic(k): Site(CANDIDATES, CANDIDATES[0], frozenset()) for k in range(4)}
    cost_model = CostModel()
    assert [name for _, name in cost_model.untried(sites)[topic(3)]] == list(CANDIDATES[1:])
    for layer in range(3):
        cost_model.enter(topic(layer), CANDIDATES[0], 1, "tile=b rows=0", -0.2)
    assert cost_model.untried(sites)[topic(3)][0][1] == "tile=b rows=0"


def test_a_kind_of_choice_that_moves_the_time_keeps_its_spread():
    cost_model = CostModel()
    for layer in range(20):
        cost_model.enter(Topic("operator", f"idle {layer}"), "a", 1, "b", 0.002)
        cost_model.enter(Topic("operator", f"lively {layer}"), "a", 1, "b", 0.1 * (-1) ** layer)
    spreads = cost_model.spreads()
    assert spreads["idle"] < spreads["unknown"] < spreads["lively"]


def test_no_round_starts_that_cannot_end():
    measurer = Simulated(one_best_each)
    assert not searched(measurer, steps=0).step(LEVELS, measurer.build_seconds)
    assert measurer.builds == [{}]


def test_a_change_answers_for_what_it_alters_downstream_but_not_for_other_buckets():
    old = [kernel("a"), kernel("b"), kernel("c"), kernel("d"), kernel("a", "bucket")]
    new = [kernel("a", "x"), kernel("b", "follows"), *old[2:]]
    (effect,) = effects(old, new, {"change": frozenset("a")}).values()
    assert (effect.own.old, effect.with_consumers.old, effect.is_shared) == (
        (0, 1),
        (0, 1, 2, 4),
        False,
    )
