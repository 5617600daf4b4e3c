"""Sorts a `While`'s variables into constants, counters, collected outputs and true state.

TensorFlow hands every tensor that a loop touches from step to step, weights and all. Only the state
has to be.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from graphkiln import ops
from graphkiln.errors import FormatError
from graphkiln.frontends.tensorflow.graph.nodes import Node, Ref
from graphkiln.frontends.tensorflow.registry import Subgraph
from graphkiln.frontends.tensorflow.translation.control import (
    common_form,
    parts_of,
    rebuilt,
)
from graphkiln.frontends.tensorflow.translation.values import Value, require_computed, tensors
from graphkiln.ir.dtypes import BOOL, INT64, is_integer
from graphkiln.ir.eval import known
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops.control import lists
from graphkiln.ops.control.carried import is_local
from graphkiln.ops.control.lists import TensorList
from graphkiln.ops.control.sequences import PaddedSequence
from graphkiln.ops.control.values import Value as Part

# For each operator that sets an item: which inputs are the list, the position and the item.
_SETTERS = {"TensorListSetItem": (0, 1, 2), "TensorArrayWriteV3": (3, 1, 2)}
# Likewise for reading one.
_GETTERS = {"TensorListGetItem": (0, 1), "TensorArrayReadV3": (2, 1)}
# The operators that must run at each step, and only then, or have a body that might.
_STEPWISE = re.compile("Random|Multinomial|CheckNumerics|Call|If|Case|While")


def _fits(node: Node, positions: Mapping[str, Sequence[int]]) -> bool:
    """A node that lacks an input is left for its converter to refuse."""
    return node.op in positions and max(positions[node.op]) < len(node.inputs)


@dataclass(frozen=True)
class _Write:
    position: Ref
    item: Ref
    grows: bool


class _ListChangedError(Exception):
    """Tracing a loop's body has shown that a list needs a more general form."""


class WhileLoop:
    """Variables go by their positions. Those that nothing needs are left out."""

    def __init__(
        self, cond: Subgraph, step: Subgraph, initial: Sequence[Value], wanted: Sequence[int]
    ) -> None:
        self.cond, self.step = cond, step
        body, count = step.body, len(initial)
        counts = (len(cond.body.parameters), len(body.parameters), len(body.results))
        if (
            set(counts) != {count}
            or len(cond.body.results) != 1
            or max(wanted, default=-1) >= count
        ):
            raise FormatError(f"its condition, body and outputs do not fit {count} variables")
        self.cond_assertions = cond.assertions(cond.body.results)
        tested = cond.body.reads([*cond.body.results, *self.cond_assertions])
        reads = {k: body.reads([body.results[k]]) for k in range(count)}
        live = {*wanted, *tested}
        while True:
            self.assertions = step.assertions(step.refs(sorted(live)))
            tested |= body.reads(self.assertions)
            if not (more := tested.union(*(reads[k] for k in live)) - live):
                break
            live |= more
        self.fixed = {
            k: initial[k] for k in live if body.source(body.results[k]) == body.parameters[k]
        }
        self.initial, self.forms = list(initial), dict(enumerate(initial))
        changing = sorted(live - self.fixed.keys())
        require_computed(initial[k] for k in changing)
        read = tested.union(*(reads[k] - {k} for k in changing))
        self.writes = {k: write for k in changing if k not in read and (write := self._write(k))}
        counters = {k: x for k in changing if (x := self._counter(k)) is not None}
        self.trips = None if self.cond_assertions else self._trips(cond.body.results[0], counters)
        self.counters = {} if self.trips is None else counters
        self.carried = [k for k in changing if k not in self.writes and k not in self.counters]
        self.projected = dict(self._projections([body.results[k] for k in changing]))

    def _write(self, k: int) -> _Write | None:
        """If each step only sets an item of this list, the items can be collected and set after."""
        body = self.step.body
        node = body.producer(body.results[k])
        if not _fits(node, _SETTERS) or not isinstance(self.initial[k], TensorList):
            return None
        target, position, item = (node.inputs[n] for n in _SETTERS[node.op])
        if body.source(target) != body.parameters[k] or k in body.reads([position, item]):
            return None
        return _Write(position, item, node.attribute("resize_if_index_out_of_bounds", False))

    def _counter(self, k: int) -> Tensor | None:
        """Where this variable starts, if each step adds one to it."""
        body, start = self.step.body, self.initial[k]
        node = body.producer(body.results[k])
        if not isinstance(start, Tensor) or start.rank or not is_integer(start.dtype):
            return None
        others = [x for x in node.inputs if body.source(x) != body.parameters[k]]
        if node.op not in ("Add", "AddV2") or len(others) != 1:
            return None
        amount = self._unchanging(self.step, others[0])
        return start if amount and not amount.rank and known.known_sizes(amount) == [1] else None

    def _unchanging(self, subgraph: Subgraph, ref: Ref) -> Tensor | None:
        body = subgraph.body
        stepwise = any(_STEPWISE.search(x.op) for x in body.needed([ref], body.parameters))
        if stepwise or not body.reads([ref]) <= self.fixed.keys():
            return None
        return tensors(subgraph.compute(self._given(subgraph, {}), [ref]))[0]

    def _trips(self, ref: Ref, counters: dict[int, Tensor]) -> Tensor | None:
        """The number of steps, if the condition only holds counters against limits."""
        body = self.cond.body
        node = body.producer(ref)
        if node.op == "LogicalAnd" and len(node.inputs) == 2:
            a, b = (self._trips(x, counters) for x in node.inputs)
            return a and b and apply("min", a, b)
        if node.op == "Less" and len(node.inputs) == 2:
            for k, start in counters.items():
                if body.source(node.inputs[0]) == body.parameters[k]:
                    limit = self._unchanging(self.cond, node.inputs[1])
                    return limit and apply("max", limit.astype(INT64) - start.astype(INT64), 0)
        return None

    def _projections(self, results: Sequence[Ref]) -> Iterator[tuple[Ref, tuple[Tensor, int]]]:
        """A recurrent cell multiplies each step's input by the same weights, which needs no loop.

        Gives each such product, with its values for all steps and the counter that picks one.
        """
        body = self.step.body
        counters = {body.parameters[k]: k for k in self.counters}
        fixed = {body.parameters[k]: x for k, x in self.fixed.items()}
        for node in body.needed(results, body.parameters):
            if node.op != "MatMul" or len(node.inputs) != 2 or node.attribute("transpose_a"):
                continue
            if not _fits(reader := body.producer(node.inputs[0]), _GETTERS):
                continue
            source, position = (body.source(reader.inputs[n]) for n in _GETTERS[reader.op])
            inputs = fixed.get(source)
            if not isinstance(inputs, TensorList) or position not in counters:
                continue
            rows = lists.items_of(inputs) if isinstance(inputs.items, PaddedSequence) else None
            if rows and all(rows.even) and (weights := self._unchanging(self.step, node.inputs[1])):
                weights = ops.transpose(weights) if node.attribute("transpose_b") else weights
                yield Ref(node.name), (ops.matmul(rows.data, weights), counters[position])

    def _given(self, subgraph: Subgraph, changing: dict[int, Value]) -> dict[Ref, Value]:
        return {subgraph.body.parameters[k]: x for k, x in (self.fixed | changing).items()}

    def _proceeds(self, state: Sequence[Value]) -> Tensor:
        if self.trips is not None:
            return constant(True)
        given = self._given(self.cond, dict(zip(self.carried, state, strict=True)))
        (holds,) = tensors(self.cond.checked(given, self.cond.body.results, self.cond_assertions))
        return ops.as_scalar(holds, "the condition").astype(BOOL)

    def _step(self, iteration: Tensor, _: Tensor, *parts: Part) -> list[Part]:
        assumed = [self.forms[k] for k in self.carried]
        state = dict(zip(self.carried, rebuilt(assumed, iter(parts)), strict=True))
        counts = {k: x + iteration.astype(x.dtype) for k, x in self.counters.items()}
        given = self._given(self.step, {**state, **counts})
        given |= {
            ref: ops.gather(rows, counts[k], from_end=False)
            for ref, (rows, k) in self.projected.items()
        }
        refs = [self.step.body.results[k] for k in self.carried]
        refs += [ref for x in self.writes.values() for ref in (x.position, x.item)]
        values = self.step.checked(given, refs, self.assertions)
        require_computed(values)
        after, written = values[: len(assumed)], tensors(values[len(assumed) :])
        written[1::2] = items = list(map(lists.as_declared, self._targets(), written[1::2]))
        self.forms |= zip(self.carried, map(common_form, assumed, after), strict=True)
        if any(self.forms[k] is not x for k, x in zip(self.carried, assumed, strict=True)):
            raise _ListChangedError
        for k, item in zip(self.writes, items, strict=True):
            if any(map(is_local, item.shape)):
                del self.writes[k]
                self.carried.append(k)
                raise _ListChangedError
        return [self._proceeds(after), *parts_of(after), *written]

    def results(self) -> dict[int, Value]:
        while True:
            starts = [self.initial[k] for k in self.carried]
            with suppress(_ListChangedError):
                ends = ops.while_loop(
                    self.trips, self._proceeds(starts), parts_of(starts), self._step
                )
                break
        found, forms = iter(ends), [self.forms[k] for k in self.carried]
        results = self.fixed | dict(zip(self.carried, rebuilt(forms, found), strict=True))
        for k, target in zip(self.writes, self._targets(), strict=True):
            positions, rows = tensors([next(found), next(found)])
            count = rows.shape[0]
            positions = ops.arange(0, count) if self._is_step_number(k) else positions
            results[k] = lists.with_rows(target, ops.narrow(positions, 0, 0, count), rows)
        if self.trips is not None:
            results |= {k: x + self.trips.astype(x.dtype) for k, x in self.counters.items()}
        return results

    def _targets(self) -> list[TensorList]:
        targets = ((self.initial[k], write.grows) for k, write in self.writes.items())
        return [
            replace(x, grows=x.grows or grows) for x, grows in targets if isinstance(x, TensorList)
        ]

    def _is_step_number(self, k: int) -> bool:
        body = self.step.body
        position = body.source(self.writes[k].position)
        starts = (x for n, x in self.counters.items() if body.parameters[n] == position)
        return any(known.known_sizes(start) == [0] for start in starts)
