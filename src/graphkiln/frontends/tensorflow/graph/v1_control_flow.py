"""Turns 1.x control flow, which routes tensors, into `While` and `If` nodes with bodies.

A body is a pair of cuts through the same table of nodes, so nothing is copied or renamed.
"""

from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias

from graphkiln.errors import FormatError
from graphkiln.frontends.tensorflow.graph.nodes import CONTROL_SLOT, Body, Node, Ref

# The predicates that must have these values, for a tensor to be computed at all.
_Conditions: TypeAlias = frozenset[tuple[Ref, int]]

_ROUTING = ("Enter", "Exit", "Merge", "Switch", "NextIteration")


def structured(original: dict[str, Node]) -> dict[str, Node]:
    nodes = {
        name: replace(x, op=x.op[3:]) if x.op.startswith("Ref") and x.op[3:] in _ROUTING else x
        for name, x in original.items()
    }
    if any(node.op in _ROUTING for node in nodes.values()):
        _require_complete(Body(nodes))
        _find_loops(nodes)
        _Branches(nodes).rewrite()
    return nodes


def _require_complete(graph: Body) -> None:
    for node in graph.nodes.values():
        for ref in node.inputs:
            graph.node(ref.node)
        least = 2 if node.op == "Switch" else int(node.op in (*_ROUTING, "LoopCond"))
        is_nameless = node.op == "Enter" and not isinstance(node.attribute("frame_name"), str)
        if len(node.inputs) < least or is_nameless:
            raise FormatError(f"the model is damaged: its {node.op} '{node.name}' is incomplete")


def _forward(nodes: dict[str, Node], old: Node, ref: Ref) -> None:
    nodes[old.name] = Node(old.name, "Identity", (ref,), old.after)


def _find_loops(nodes: dict[str, Node]) -> None:
    """A variable goes through Enter, Merge and Switch, then to NextIteration or to Exit."""
    readers: dict[tuple[str, str], list[Node]] = defaultdict(list)
    frames: dict[str, list[Node]] = defaultdict(list)
    graph = Body(nodes)
    for node in nodes.values():
        if node.op == "Enter":
            frames[node.attribute("frame_name")].append(node)
        elif node.op in _ROUTING:
            for ref in node.inputs if node.op == "Merge" else node.inputs[:1]:
                readers[graph.source(ref, ["Identity"]).node, node.op].append(node)

    def is_loop_switch(node: Node) -> bool:
        return nodes[graph.source(node.inputs[1], ["Identity"]).node].op == "LoopCond"

    for frame, enters in frames.items():
        pairs = [(enter, merge) for enter in enters for merge in readers[enter.name, "Merge"]]
        pairs = [
            (e, m) for e, m in pairs if any(nodes[x.node].op == "NextIteration" for x in m.inputs)
        ]
        name = f"{frame.removesuffix('/while_context')}/(loop)"
        predicates, following = [], []
        for position, (_, merge) in enumerate(pairs):
            following += [x for x in merge.inputs if nodes[x.node].op == "NextIteration"]
            for switch in filter(is_loop_switch, readers[merge.name, "Switch"]):
                predicates.append(switch.inputs[1])
                nodes[switch.name] = replace(switch, inputs=switch.inputs[:1])
                for leaving in readers[switch.name, "Exit"]:
                    nodes[leaving.name] = replace(leaving, inputs=(Ref(name, position),))
        fixed = tuple(Ref(enter.name) for enter in enters)
        parameters = (*(Ref(merge.name) for _, merge in pairs), *fixed)
        bodies = {
            "cond": Body(nodes, parameters, tuple(predicates[:1])),
            "body": Body(nodes, parameters, (*following, *fixed)),
        }
        starts = tuple(enter.inputs[0] for enter in (*(x for x, _ in pairs), *enters))
        nodes[name] = Node(name, "While", starts, tuple(x for e in enters for x in e.after), bodies)
        for ref in parameters:
            nodes[ref.node] = Node(ref.node, "Enter")
    for node in list(nodes.values()):
        if node.op in ("NextIteration", "LoopCond"):
            _forward(nodes, node, node.inputs[0])


class _Branches:
    """Merges that choose by one predicate, and do not depend on each other, make one `If`."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self.nodes, self.graph = nodes, Body(nodes)
        self.conditions: dict[str, _Conditions] = {}
        self.predicates: dict[str, Ref] = {}
        # By surroundings, predicate and stage: each merge, with its false and its true input.
        self.groups: dict[tuple[_Conditions, Ref, int], list[tuple[Node, Ref, Ref]]] = {}
        # The most merges on any path to a node. Two merges of one stage cannot need each other.
        self.stages: dict[str, int] = {}
        for node in self.graph.ancestry(nodes):
            self._visit(node)

    def _of(self, ref: Ref) -> _Conditions:
        is_side = ref.node in self.predicates and ref.output != CONTROL_SLOT
        own = {(self.predicates[ref.node], ref.output)} if is_side else ()
        return self.conditions[ref.node].union(own)

    def _visit(self, node: Node) -> None:
        given = [self._of(ref) for ref in node.inputs]
        before = (*(ref.node for ref in node.inputs), *node.after)
        self.stages[node.name] = max((self.stages.get(name, 0) for name in before), default=0)
        if node.op != "Merge":
            waited = (self.conditions.get(name, ()) for name in node.after)
            self.conditions[node.name] = frozenset().union(*given, *waited)
            if node.op == "Switch" and len(node.inputs) == 2:
                self.predicates[node.name] = self.graph.source(node.inputs[1], ["Identity"])
                after = (*node.after, node.inputs[1].node)
                self.nodes[node.name] = replace(node, inputs=node.inputs[:1], after=after)
            return
        common = self.conditions[node.name] = given[0].intersection(*given)
        self.stages[node.name] += 1
        if len(given) == 1:
            _forward(self.nodes, node, node.inputs[0])
        elif len(given) == 2 and (apart := [x for x in given[0] if (x[0], 1 - x[1]) in given[1]]):
            predicate, first_is_true = min(apart)
            otherwise, then = node.inputs[::-1] if first_is_true else node.inputs
            stage = self.stages[node.name] = max(
                self.stages[node.name], self.stages[predicate.node] + 1
            )
            key = (common, predicate, stage)
            self.groups.setdefault(key, []).append((node, otherwise, then))

    def rewrite(self) -> None:
        # Inner ones first, since an outer one must capture what they capture.
        for key in sorted(self.groups, key=lambda key: -len(key[0])):
            (common, predicate, _), members = key, self.groups[key]
            merges, otherwise, then = zip(*members, strict=True)
            sides = [self._outside(x, predicate, side) for side, x in enumerate((otherwise, then))]
            outside = dict.fromkeys(ref for side in sides for ref in side)
            captured = tuple(ref for ref in outside if ref.output != CONTROL_SLOT)
            awaited = tuple(ref.node for ref in outside if ref.output == CONTROL_SLOT)
            branches = {
                "then_branch": Body(self.nodes, captured, then, outside=frozenset(awaited)),
                "else_branch": Body(self.nodes, captured, otherwise, outside=frozenset(awaited)),
            }
            name = f"{merges[0].name}/(branch)"
            self.nodes[name] = Node(name, "If", (predicate, *captured), awaited, branches)
            self.conditions[name] = common
            for position, merge in enumerate(merges):
                _forward(self.nodes, merge, Ref(name, position))

    def _outside(self, results: tuple[Ref, ...], predicate: Ref, side: int) -> list[Ref]:
        """What a branch reads or waits for that is computed whether or not it is taken."""
        seen, stack = dict.fromkeys(results), list(results)
        while stack:
            ref = stack.pop()
            if (predicate, side) in self._of(ref):
                node = self.nodes[ref.node]
                awaited = (Ref(name, CONTROL_SLOT) for name in node.after if name in self.nodes)
                new = [x for x in (*node.inputs, *awaited) if x not in seen]
                seen.update(dict.fromkeys(new))
                stack += new
        return [ref for ref in seen if (predicate, side) not in self._of(ref)]
