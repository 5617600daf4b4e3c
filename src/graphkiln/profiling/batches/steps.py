"""Explains why throughput falls from one batch size to the next, by the kernel most to blame."""

from collections import defaultdict

import numpy as np

from graphkiln.measurement.regions import Region, match
from graphkiln.profiling.presentation.text import amount, plural, worker_noun
from graphkiln.profiling.runs import Run

# A cause is named if it makes a kernel at least this much less efficient.
_NOTICEABLE = 0.02


def explain_step(before: Run, after: Run, axis: str) -> str:
    """Kernels are matched by their nodes, since each size may have kernels of its own."""
    runs = before, after
    infos = [{k: run.variant.kernels[k] for k in run.counts} for run in runs]
    seconds = [np.bincount(run.kernels, run.timings.seconds / run.sizes[axis]) for run in runs]
    alike: dict[tuple[str, ...], list[Region]] = defaultdict(list)
    for region in match(*infos):
        if region.old and region.new:
            alike[tuple(infos[1][k].name for k in region.new)].append(region)

    def growth(regions: list[Region]) -> float:
        return float(sum(seconds[1][[*x.new]].sum() - seconds[0][[*x.old]].sum() for x in regions))

    worst = max(alike.values(), key=growth, default=[])
    if growth(worst) <= 0:
        return "No kernel is slower for each item, so the loss lies between the kernels."
    old = max(worst[0].old, key=lambda k: seconds[0][k])
    new = max(worst[0].new, key=lambda k: seconds[1][k])
    info = infos[1][new]
    node = f" (node {info.nodes[0]!r})" if info.nodes else ""
    return f"{info.name}{node} loses most. {_cause((before, old), (after, new), axis)}"


def _cause(before: tuple[Run, int], after: tuple[Run, int], axis: str) -> str:
    (old_run, old), (run, new) = before, after
    workers, worker = run.workers, worker_noun(run.variant.target)
    had, has = old_run.tiles(old), run.tiles(new)
    if not had or not has:
        return "Its tiles depend on data, or the file does not record them."

    def use(tiles: int) -> float:
        return tiles / (-(-tiles // workers) * workers)

    earlier = f"had {had} at {old_run.sizes[axis]}"
    tiling = f"It has {plural(has, 'tile')} for {plural(workers, worker)}, and {earlier}"
    if use(has) < use(had) - _NOTICEABLE:
        return f"{tiling}: the last round leaves {plural(-has % workers, worker)} idle."
    if not run.is_on_gpu and (cause := _cause_in_a_core(before, after)):
        return f"{tiling}. {cause}"
    return f"{tiling}, so idle {worker}s are not the cause: each tile does less in its time."


def _cause_in_a_core(before: tuple[Run, int], after: tuple[Run, int]) -> str | None:
    (old_run, old), (run, new) = before, after
    had, has = old_run.variant.kernels[old].row_tiling, run.variant.kernels[new].row_tiling
    if had and has and has[0] / has[1] < had[0] / had[1] * (1 - _NOTICEABLE):
        return (
            f"Its {has[0]} rows take {plural(has[1], 'register tile')}, each a pass over "
            f"the weights, where {had[0]} took {had[1]}."
        )
    counts = old_run.counts[old], run.counts[new]
    caches = {"L2": run.workers * run.target.l2_bytes, "L3": run.target.l3_bytes}
    for level, capacity in caches.items():
        if counts[0] and counts[1] and counts[0].tensor_bytes <= capacity < counts[1].tensor_bytes:
            return f"Its tensors no longer fit the {amount(capacity, 'B')} of {level}."
    return None
