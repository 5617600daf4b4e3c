"""Prove that two traces compute the same, by value numbering. A failure proves nothing."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphkiln.frontends.torch import nodes
from graphkiln.frontends.torch.operators.randomness import is_random
from graphkiln.frontends.torch.tensors import SYMBOLIC, to_array

_RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "flatten", "unflatten")
# These do nothing when they keep the shape and the type.
_IDENTITIES = ("alias", "contiguous", "detach", "expand", "slice", "to", "type_as")
_COPIES = ("clone", "_to_copy")


@dataclass
class ValueNumbering:
    """Gives equal numbers to results that are equal for all inputs, in any number of graphs."""

    _numbers: dict[Hashable, int] = field(default_factory=dict)

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(
        self,
        graph: Any,
        ends: Sequence[Any],
        sources: Mapping[Any, Any],
        sizes: Mapping[Any, Any],
    ) -> Hashable:
        """`sources` has a weight or a name for each placeholder, and `sizes` for each symbol."""
        return _Walk(self, sizes).run(graph, ends, {k: _source(x) for k, x in sources.items()})


def effects(graph: Any) -> list[Any]:
    """The nodes that count though no result needs them: writes, and assertions about data."""
    return [x for x in graph.nodes if _writes(x)] + [
        x for x in nodes.assertions(graph) if _reads_data(x)
    ]


def _writes(node: Any) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def _reads_data(assertion: Any) -> bool:
    traced = (x.meta.get("val") for x in assertion.all_input_nodes)
    return any(isinstance(x, torch.Tensor) or _hint(x) is None for x in traced)


def _hint(value: Any) -> Any:
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def _source(value: Any) -> Hashable:
    """A constant that `forward` makes is a new tensor in each trace, so its values name it."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if type(value) is not torch.Tensor or value.is_meta or value.layout != torch.strided:
        return id(value)
    return value.dtype, value.shape, hashlib.sha256(to_array(value).tobytes()).digest()


@dataclass
class _Walk:
    numbering: ValueNumbering
    sizes: Mapping[Any, Any]
    writes: int = 0
    draws: int = 0
    may_write: bool = False

    def run(self, graph: Any, ends: Sequence[Any], sources: Mapping[Any, Hashable]) -> Hashable:
        self.may_write |= any(map(_writes, graph.nodes))
        keys: dict[Any, Any] = {}
        for node in nodes.needed(graph, ends):
            keys[node] = self._key(node, keys, sources)
        return self._spelled(ends, keys)

    def _spelled(self, value: Any, keys: Mapping[Any, Any]) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(self._spelled(x, keys) for x in value)
        return keys[value] if isinstance(value, torch.fx.Node) else repr(value)

    def _size(self, traced: Any) -> str | None:
        """As the literal that a trace with these sizes would hold. None if it comes from data."""
        if not isinstance(traced, SYMBOLIC):
            return repr(traced)
        formula = traced.node.expr
        if not formula.free_symbols <= self.sizes.keys():
            return None
        try:
            formula = formula.xreplace(self.sizes)
        except (ZeroDivisionError, AssertionError):
            return None
        kind = traced.node.pytype
        return str(formula) if formula.free_symbols else repr(kind(formula))

    def _key(self, node: Any, keys: Mapping[Any, Any], sources: Mapping[Any, Hashable]) -> Any:
        """A tensor's key is (a number for its elements in row-major order, shape, type)."""
        traced = node.meta.get("val")
        if isinstance(traced, (*SYMBOLIC, int, float)) and (size := self._size(traced)):
            return size
        if not isinstance(traced, torch.Tensor):
            return self._computed(node, keys, sources)
        kind = (tuple(map(self._size, traced.shape)), traced.dtype)
        name = getattr(node.target, "_opname", None)
        is_plain = name in _IDENTITIES or (name in _COPIES and not self.may_write)
        if None not in kind[0] and (is_plain or name in _RESHAPES):
            elements, shape, dtype = keys[node.args[0]]
            if dtype == traced.dtype and (name in _RESHAPES or shape == kind[0]):
                return (elements, *kind)
        return (self._computed(node, keys, sources), *kind)

    def _computed(self, node: Any, keys: Mapping[Any, Any], sources: Mapping[Any, Hashable]) -> int:
        if node.op == "placeholder":
            return self.numbering.number(sources[node])
        if node.op == "get_attr":
            return self.numbering.number(self._attribute(nodes.attribute(node)))
        given = nodes.arguments_of(node)
        # A causal mask hides nothing from a single key.
        if "is_causal" in given and "key" in given and keys[given["key"]][1][-2] == "1":
            del given["is_causal"]
        self.writes += _writes(node)
        self.draws += is_random(node)
        spelled = (tuple(given), self._spelled(list(given.values()), keys))
        draw = self.draws if is_random(node) else 0
        return self.numbering.number((node.target, spelled, self.writes, draw))

    def _attribute(self, value: Any) -> Hashable:
        if not isinstance(value, torch.fx.GraphModule):
            return _source(value)
        graph = value.graph
        sources = {x: ("operand", k) for k, x in enumerate(graph.find_nodes(op="placeholder"))}
        return self.run(graph, [*nodes.results(graph), *effects(graph)], sources)
