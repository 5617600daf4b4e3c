"""No two buffers that may be live together share a byte, at any size and in any order of tasks."""

import itertools
import random

import pytest

from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.primitives import Input
from graphkiln.ir.tensor import Tensor
from graphkiln.plan import arena
from graphkiln.plan.arena import pack
from graphkiln.plan.interference import Lifetime
from graphkiln.plan.model import Kernel
from graphkiln.plan.streams import assign_streams


def random_stage(draw, reuse=True):
    kernels, needs, lifetimes = [], [], []
    sizes = [draw.randrange(5000) for _ in range(draw.choice([2, 40]))]
    for position in range(draw.randrange(1, 40)):
        recent = range(max(position - draw.choice([2, 6, 40]), 0), position)
        needs.append(draw.sample(recent, min(draw.randrange(4), len(recent))))
        reads = tuple(kernels[k].result for k in needs[-1])
        twin = draw.choice([None, *reads])
        result = Tensor(Input(""), twin.shape if twin else [draw.choice(sizes)], FLOAT32)
        kernel = Kernel(result, reads, (twin,) if twin else (), frozenset(), 0, draw.random() < 0.3)
        kernels.append(kernel)
        lifetimes.append(
            Lifetime([result], 4 * result.size, 4 * result.size, [position], [position])
        )
        for k in needs[-1]:
            lifetimes[k].users.append(position)
    schedule = assign_streams(kernels, needs, draw.choice([1, 2, 4]))
    return pack(schedule, lifetimes, reuse), needs


def ancestors_of(stage):
    result = []
    for task in stage.tasks:
        result.append(set(task.predecessors).union(*(result[k] for k in task.predecessors)))
    return result


@pytest.mark.parametrize("seed", range(200))
def test_live_buffers_never_overlap(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(arena, "_MOST_PAIRS", seed % 3 * 40)
        monkeypatch.setattr(arena, "_PAIRS_FOR_A_BUFFER", 0)
    draw = random.Random(seed)
    stage, needs = random_stage(draw)
    before = ancestors_of(stage)
    assert all(set(needed) <= before[k] for k, needed in enumerate(needs))
    position = {task.kernel.result: k for k, task in enumerate(stage.tasks)}
    assert sorted(position[x] for slot in stage.slots for x in slot.owners) == list(
        range(len(needs))
    )

    def is_over_before(old, new):
        users = {old} | {k for k, needed in enumerate(needs) if old in needed}
        in_place = stage.tasks[old].kernel.result in stage.tasks[new].kernel.overwritable
        return users - ({new} if in_place else set()) <= before[new]

    assert all(len({x.shape for x in slot.owners}) == 1 for slot in stage.slots)
    # The plan was made for other sizes than these.
    spans, ends = {}, []
    for slot in stage.slots:
        start = max((ends[k] for k in slot.above), default=0)
        ends.append(start + draw.randrange(1, 9000))
        spans.update({position[owner]: (start, ends[-1]) for owner in slot.owners})
    for a, b in itertools.combinations(sorted(spans), 2):
        if spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]:
            assert is_over_before(a, b), (a, b)


@pytest.mark.parametrize("seed", range(20))
def test_the_figures_are_in_order(seed):
    shared, _ = random_stage(random.Random(seed))
    unshared, _ = random_stage(random.Random(seed), reuse=False)
    assert shared.live_peak_bytes <= shared.arena_bytes <= unshared.arena_bytes
    assert unshared.arena_bytes >= shared.unshared_bytes
    assert all(len(slot.owners) == 1 for slot in unshared.slots)


def test_a_wide_stage_reuses_memory_with_few_constraints():
    """Each branch makes a temporary and then a result, and the last kernel reads all results."""
    branches, kernels, needs, lifetimes = 2000, [], [], []
    for position in range(2 * branches + 1):
        is_last = position == 2 * branches
        needs.append(range(1, position, 2) if is_last else [position - 1] * (position % 2))
        result = Tensor(Input(""), [16 if position % 2 else 1024], FLOAT32)
        kernels.append(Kernel(result, (), (), frozenset(), 0, False))
        lifetimes.append(
            Lifetime([result], 4 * result.size, 4 * result.size, [position], [position])
        )
        for k in needs[-1]:
            lifetimes[k].users.append(position)
    stage = pack(assign_streams(kernels, needs, 4), lifetimes, reuse=True)
    assert stage.arena_bytes <= 1.5 * stage.live_peak_bytes
    assert sum(len(slot.above) for slot in stage.slots) < 20 * branches
