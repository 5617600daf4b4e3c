"""Nodes, and the bodies that they make: a model's graph, a function, a branch or a loop's step."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import Message as AnyMessage  # type: ignore[import-untyped, unused-ignore]

from graphkiln.errors import FormatError
from graphkiln.frontends.tensorflow.graph.attributes import value_of

_PASSING = ("Identity", "Switch", "StopGradient")
# As in TensorFlow, this output stands for a node's having run.
CONTROL_SLOT = -1


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node

    @staticmethod
    def parse(name: str) -> "Ref":
        match = re.fullmatch(r"(.*):([0-9]+)", name)
        return Ref(match[1], int(match[2])) if match else Ref(name)


@dataclass(frozen=True)
class Node:
    """`after` names the nodes that must run first, though it reads nothing of theirs."""

    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    after: tuple[str, ...] = ()
    # Weights are read only if they are used, so a value may still be a message or a function.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        if isinstance(value, AnyMessage):
            return value_of(value)
        return value() if callable(value) else value


def ordered(starts: Iterable[str], before: Callable[[str], Iterable[str]]) -> list[str]:
    """These names and all that lie before them, the earliest first."""
    order: list[str] = []
    finished: dict[str, bool] = {}
    stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(starts))]
    while stack:
        current, waiting = stack[-1]
        if (name := next(waiting, None)) is None:
            stack.pop()
            if current is not None:
                finished[current] = True
                order.append(current)
        elif name not in finished:
            finished[name] = False
            stack.append((name, iter(before(name))))
        elif not finished[name]:
            raise FormatError(f"the model is damaged: the node '{name}' depends on itself")
    return order


@dataclass(frozen=True)
class Body:
    """What lies between `parameters` and `results`. `effects` are nodes that run in any case.

    `outside` are nodes around a 1.x branch that it waits for, but that are no part of it.
    """

    nodes: Mapping[str, Node]
    parameters: tuple[Ref, ...] = ()
    results: tuple[Ref, ...] = ()
    effects: tuple[str, ...] = ()
    outside: frozenset[str] = frozenset()

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise FormatError(f"the model is damaged: it reads a node '{name}' that it lacks")
        return self.nodes[name]

    def needed(self, results: Iterable[Ref], given: Container[Ref]) -> list[Node]:
        """The nodes that compute `results` from `given`, producers first."""

        def producers(refs: Iterable[Ref]) -> list[str]:
            return [ref.node for ref in refs if ref not in given]

        names = ordered(producers(results), lambda name: producers(self.node(name).inputs))
        return [self.nodes[name] for name in names]

    def ancestry(self, names: Iterable[str], given: Container[Ref] = ()) -> list[Node]:
        """Like `needed`, with the nodes that merely have to run first."""

        def before(name: str) -> list[str]:
            node = self.nodes[name]
            refs = (*node.inputs, *map(Ref, node.after))
            names = (x.node for x in refs if x not in given)
            return [x for x in names if x in self.nodes and x not in self.outside]

        return [
            self.nodes[name] for name in ordered(filter(self.nodes.__contains__, names), before)
        ]

    def reads(self, results: Iterable[Ref]) -> set[int]:
        """The positions of the parameters that these results depend on."""
        results = list(results)
        nodes = self.needed(results, set(self.parameters))
        used = {*results, *(ref for node in nodes for ref in node.inputs)}
        return {position for position, ref in enumerate(self.parameters) if ref in used}

    def source(self, ref: Ref, through: Container[str] = _PASSING) -> Ref:
        """Where a tensor comes from, past the nodes that only hand it on."""
        for _ in self.nodes:
            node = None if ref in self.parameters else self.node(ref.node)
            if node is None or node.op not in through or not node.inputs:
                break
            ref = node.inputs[0]
        return ref

    def producer(self, ref: Ref) -> Node:
        """The node that `source` finds. A parameter counts as a node without an operator."""
        ref = self.source(ref)
        return Node(ref.node, "") if ref in self.parameters else self.node(ref.node)
