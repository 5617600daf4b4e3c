"""Operator fusion: decides which maps are stored, and inlines the rest into their readers.

First each matmul, convolution and attention claims the element-wise maps that follow it, as its
epilogue. Then, from the outputs backwards, a map is inlined unless computing it again at each place
that reads it costs more than storing it.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from graphkiln.decisions import Decisions, sizes_text
from graphkiln.ir import expr, sizes
from graphkiln.ir.access import has_fold, reads_in_step, strided_view, viewed
from graphkiln.ir.addressing import loop_variables
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.expr import Expr, Fold, Guarded, Load, Lookup
from graphkiln.ir.graph import Graph
from graphkiln.ir.primitives import HEAVY, Map
from graphkiln.ir.rewrite import element, replace_loads
from graphkiln.ir.sizes import Index, Shape, Size
from graphkiln.ir.tensor import Tensor

# In vector instructions for each element. Within one kernel a row is still in cache for the second
# reading, and storing would split the kernel in two, so more recomputation pays there.
_STORE_AND_LOAD = 4
_SECOND_PASS = 24
_LAUNCH = 2000
# Where recomputing and storing are within this factor by the estimate, the tuner may try the other.
_DOUBT = 4
# These bound the size of a kernel's source, and so the C compiler's time.
_MOST_INLINED = 96
_MOST_IN_EPILOGUE = 32
_LONGEST_INDEX = 1000

ENDS_AN_EPILOGUE = "it ends an epilogue"
NEEDED_WHOLE = "an output or a template needs all of it"


@dataclass(frozen=True)
class _Site:
    """A place where a kernel reads a tensor, and the loops that repeat the reading."""

    root: Tensor
    indices: Shape
    loops: tuple[Index, ...]
    guarded: bool


def fuse(graph: Graph, estimate: Estimate, decisions: Decisions) -> None:
    _Fusion(graph, estimate, decisions).run()


class _Fusion:
    def __init__(self, graph: Graph, estimate: Estimate, decisions: Decisions) -> None:
        self.graph, self.estimate, self.decisions = graph, estimate, decisions
        self.users = graph.users()
        self.position = {tensor: k for k, tensor in enumerate(self.users)}
        self.needed_whole = graph.pinned().union(*(x.op.direct_operands for x in self.users))
        self.epilogue_ends: set[Tensor] = set()
        self.inlined: set[Tensor] = set()
        self.sites: dict[Tensor, dict[_Site, None]] = defaultdict(dict)
        self.opened: dict[tuple[Tensor, Shape], Expr] = {}
        self.members: dict[Tensor, list[Tensor]] = defaultdict(list)

    def run(self) -> None:
        for tensor in reversed(self.users):
            if isinstance(tensor.op, HEAVY):
                self._claim_epilogue(tensor)
        for tensor in reversed(self.users):
            self._place(tensor)
        for load_key, body in reversed(self.opened.items()):
            self.opened[load_key] = self._with_inlined(body)
        for tensor in self.users:
            if isinstance(tensor.op, Map) and self.members[tensor]:
                tensor.op = Map(self._with_inlined(tensor.op.body))
                tensor.credit(x for member in reversed(self.members[tensor]) for x in member.nodes)

    def _with_inlined(self, body: Expr) -> Expr:
        def replace(load: Load) -> Expr:
            if load.tensor not in self.inlined:
                return load
            # An index that comes from an inlined tensor has changed since the load was opened.
            known = self.opened.get((load.tensor, load.indices))
            return known or self._with_inlined(element(load.tensor, load.indices))

        return replace_loads(body, replace)

    def _claim_epilogue(self, anchor: Tensor) -> None:
        """Take the longest run of maps after which only the last one's value is still needed."""
        group, best = [anchor], 1
        waiting = sorted({self.position[x]: x for x in self.users[anchor]}.items())
        while waiting and group[-1] not in self.needed_whole and len(group) < _MOST_IN_EPILOGUE:
            _, reader = heapq.heappop(waiting)
            if reader is group[-1]:
                continue
            if not self._extends_epilogue(reader, group):
                break
            group.append(reader)
            if all(other is reader for _, other in waiting):
                best = len(group)
            for user in self.users[reader]:
                heapq.heappush(waiting, (self.position[user], user))
        if best > 1:
            self.inlined.update(group[1 : best - 1])
            self.epilogue_ends.add(group[best - 1])

    def _extends_epilogue(self, reader: Tensor, group: list[Tensor]) -> bool:
        return (
            isinstance(reader.op, Map)
            and reader not in self.inlined
            and reader not in self.epilogue_ends
            and not has_fold(reader.op.body)
            and all(reads_in_step(reader, x) for x in reader.op.operands if x in group)
        )

    def _place(self, tensor: Tensor) -> None:
        if not isinstance(tensor.op, Map):
            self.needed_whole.update(tensor.op.operands)
            return
        sites = list(self.sites.pop(tensor, ()))
        if tensor not in self.inlined and (reason := self._reason_to_store(tensor, sites)):
            self.graph.notes[tensor] = reason
            if self._stays_a_view(tensor):
                self.needed_whole.update(tensor.op.operands)
            loops = tuple(i for i in tensor.indices if isinstance(i, Index))
            self._record(tensor.op.body, _Site(tensor, (), loops, False))
            return
        self.inlined.add(tensor)
        for site in sites:
            key = (tensor, site.indices)
            if key not in self.opened:
                self.opened[key] = element(tensor, site.indices)
            self.members[site.root].append(tensor)
            self._record(self.opened[key], site)

    def _stays_a_view(self, tensor: Tensor) -> bool:
        """Templates read strided operands where they lie."""
        readers = self.users[tensor]
        only_templates = bool(readers) and all(isinstance(x.op, HEAVY) for x in readers)
        plain = tensor not in self.epilogue_ends
        return only_templates and plain and strided_view(tensor) is not None

    def _record(self, body: Expr, outer: _Site) -> None:
        for load, loops, guarded in _readings(body, outer.loops, outer.guarded):
            if not guarded:
                loops = _loops_that_repeat(loops, loop_variables(*load.indices), outer.root)
            self.sites[load.tensor][_Site(outer.root, load.indices, loops, guarded)] = None

    def _reason_to_store(self, tensor: Tensor, sites: list[_Site]) -> str | None:
        assert isinstance(tensor.op, Map)
        if tensor in self.graph.notes:
            return self.graph.notes[tensor]
        if tensor in self.epilogue_ends:
            return ENDS_AN_EPILOGUE
        if tensor in self.needed_whole:
            return NEEDED_WHOLE
        ignored = [k for k, i in enumerate(tensor.indices) if i not in tensor.op.body.free]
        atoms = (x for site in sites for k in ignored for x in sizes.atoms(site.indices[k]))
        if any(isinstance(atom, Lookup) and atom.node is not None for atom in atoms):
            return "an index into it must be checked"
        roots = {site.root for site in sites}
        if any(len(self.members[root]) + len(sites) > _MOST_INLINED for root in roots):
            return "its reader's kernel is large enough"
        own = max(_length(node.sizes) for node in expr.walk(tensor.op.body))
        if any(own * _length(site.indices) > _LONGEST_INDEX for site in sites):
            return "its indices would grow too long"
        count = max(self.estimate(tensor.size), 1)
        loops = sizes.total(sizes.product(v.extent for v in site.loops) for site in sites)
        evaluations, batched = self.estimate(loops), self.estimate.batched
        if any(site.guarded for site in sites):
            # The parts of a reduction over a batch cover more than a batch of 1, but skip the rest.
            evaluations = min(evaluations, count * batched(loops) // max(batched(tensor.size), 1))
        if has_fold(tensor.op.body):
            if roots & self.epilogue_ends or any(site.guarded for site in sites):
                return "a reduction cannot run in an epilogue or under a condition"
            if any(_only_transposes(site) for site in sites):
                return "its reduction is best done in its own layout"
            # With open sizes, a repetition that is typically once may be any number of times.
            repeated = any(set(site.loops) - loop_variables(*site.indices) for site in sites)
            if evaluations > count or repeated:
                return "its reduction would be repeated"
            return None
        reduced = any(not set(site.loops) <= set(site.root.indices) for site in sites)
        in_passes = len(sites) == 2 or (reduced and evaluations == len(sites) * count)
        allowance = _SECOND_PASS if len(roots) == 1 and in_passes else _STORE_AND_LOAD
        work, times = self._work(tensor), evaluations / count
        excess = (evaluations - count) * work / (count * allowance + _LAUNCH)
        cuts = ("stored", "inlined") if excess > 1 else ("inlined", "stored")
        cut = cuts[0]
        if 1 / _DOUBT < excess < _DOUBT:
            key = f"fusion {tensor.dtype} {sizes_text(tensor.shape)} of work {work:.0f}"
            key += f", read {times:.1f} times by {len(roots)}"
            nodes = [*tensor.nodes[-1:], *(node for root in roots for node in root.nodes[-1:])]
            cut = self.decisions.apply(self.decisions.choose("subgraph", key, cuts), nodes)
        return f"it would be computed {times:.1f} times" if cut == "stored" else None

    def _work(self, tensor: Tensor) -> float:
        """The work of one element, with that of the maps that exist only to feed it."""
        total, stack = 0.0, [tensor]
        while stack and total < _LAUNCH:
            op = stack.pop().op
            assert isinstance(op, Map)
            feeders = [
                x
                for x in op.operands
                if isinstance(x.op, Map) and len(self.users[x]) == 1 and not has_fold(x.op.body)
                if x not in self.epilogue_ends and x not in self.needed_whole
            ]
            total += self.estimate.work(op.body) - len(feeders)
            stack += feeders
        return total


def _length(indices: Iterable[Size]) -> int:
    return sum(map(sizes.atom_count, indices))


def _only_transposes(site: _Site) -> bool:
    """Whether a site is in a view whose last axis is not the last of what it reads."""
    last = [[i for i in indices if i != 0][-1:] for indices in (site.root.indices, site.indices)]
    return viewed(site.root) is not None and not {*last[0]} <= loop_variables(*last[1])


def _readings(
    body: Expr, loops: tuple[Index, ...], guarded: bool
) -> Iterator[tuple[Load, tuple[Index, ...], bool]]:
    stack, seen = [(body, loops, guarded)], set()
    while stack:
        if (item := stack.pop()) in seen:
            continue
        seen.add(item)
        node, loops, guarded = item
        if isinstance(node, Load):
            yield node, loops, guarded
        stack.extend((lookup.value, loops, guarded) for lookup in node.lookups)
        if isinstance(node, Fold):
            loops += node.variables
        stack.extend((x, loops, guarded or isinstance(node, Guarded)) for x in node.children)


def _loops_that_repeat(
    loops: tuple[Index, ...], used: set[Index], root: Tensor
) -> tuple[Index, ...]:
    """Kernels hoist a value out of the reductions and the innermost loop that it does not need."""
    own = [i for i in root.indices if isinstance(i, Index)]
    kept = list(loops)
    while kept and kept[-1] not in used and kept[-1] not in own[:-1]:
        kept.pop()
    return tuple(kept)
