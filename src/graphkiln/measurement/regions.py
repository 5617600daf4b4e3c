"""Matches the kernels of two builds, and finds those that each change between them affects."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from graphkiln.runtime.format.manifest import KernelInfo

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Region:
    """Kernels of an old build and of a new one, by position, that do the work of the same nodes."""

    nodes: frozenset[str] = frozenset()
    old: tuple[int, ...] = ()
    new: tuple[int, ...] = ()

    @staticmethod
    def union(regions: Iterable["Region"]) -> "Region":
        parts = list(regions)
        return Region(
            frozenset[str]().union(*(x.nodes for x in parts)),
            tuple(sorted({k for x in parts for k in x.old})),
            tuple(sorted({k for x in parts for k in x.new})),
        )


@dataclass(frozen=True)
class Effect:
    """`own` are the kernels that a change altered. `with_consumers` adds the kernels after them.

    An effect that `is_shared` with another change says nothing about either.
    """

    own: Region
    with_consumers: Region
    is_shared: bool


def match(old: Mapping[int, KernelInfo], new: Mapping[int, KernelInfo]) -> list[Region]:
    """The smallest regions, in the old build's order."""
    holder: dict[str, Region] = {}
    for is_new, kernels in enumerate((old, new)):
        for position, kernel in kernels.items():
            nodes = frozenset(kernel.nodes or [kernel.name])
            region = Region(nodes, (), (position,)) if is_new else Region(nodes, (position,), ())
            region = Region.union({region, *(holder[x] for x in nodes if x in holder)})
            holder.update(dict.fromkeys(region.nodes, region))
    return sorted(set(holder.values()), key=lambda x: (not x.old, x.old, x.new))


def effects(
    old: Sequence[KernelInfo], new: Sequence[KernelInfo], changes: Mapping[K, frozenset[str]]
) -> dict[K, Effect]:
    """`changes` gives the nodes at which each one applies."""
    regions = match(dict(enumerate(old)), dict(enumerate(new)))
    altered = [_altered(region, old, new) for region in regions]
    claims = [[x for x, nodes in changes.items() if nodes & region.nodes] for region in regions]
    own: dict[K, list[Region]] = defaultdict(list)
    with_consumers: dict[K, list[Region]] = defaultdict(list)
    shared = {change for claim in claims if len(claim) > 1 for change in claim}
    leaders: list[K] = []
    for region, part, claim in zip(regions, altered, claims, strict=True):
        # A kernel's defaults may follow the one before it, so that one's change alters it too.
        differs = bool(part.old or part.new)
        for change in claim or leaders:
            with_consumers[change].append(region)
            if claim or differs:
                # A pass may alter a kernel's code and leave its description as it was.
                own[change].append(part if differs else region)
        leaders = claim or (leaders if differs else [])
    return {
        x: Effect(Region.union(own[x]), Region.union(with_consumers[x]), x in shared) for x in own
    }


def _altered(region: Region, old: Sequence[KernelInfo], new: Sequence[KernelInfo]) -> Region:
    """Without the kernels that both builds have, such as those of other buckets."""
    before = {k: replace(old[k], config_source="", stream=0) for k in region.old}
    after = {k: replace(new[k], config_source="", stream=0) for k in region.new}
    common = {*before.values()} & {*after.values()}
    kept = [tuple(k for k, x in side.items() if x not in common) for side in (before, after)]
    return Region(region.nodes, *kept) if all(kept) or not any(kept) else region
