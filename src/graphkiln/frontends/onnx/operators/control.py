"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from graphkiln import ops
from graphkiln.errors import FormatError, InputError, UndecidedError, UnsupportedError
from graphkiln.frontends.onnx import carried
from graphkiln.frontends.onnx.arguments import counted, scalar_argument
from graphkiln.frontends.onnx.registry import Subgraph, converts
from graphkiln.frontends.onnx.values import Value, kind_of
from graphkiln.ir import control, dtypes, sizes
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.eval import known
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import Tensor, apply, constant
from graphkiln.ops import sequences
from graphkiln.ops.sequences import Listed, Padded


class _TraceAgainError(Exception):
    """Tracing a body has shown that a value needs a more general form."""


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if other := next((x for x in values if not isinstance(x, Tensor)), None):
        raise UnsupportedError(f"its body gives {kind_of(other)}, which is not supported there")
    return [x for x in values if isinstance(x, Tensor)]


def _condition(tensor: Tensor) -> Tensor:
    return scalar_argument(tensor, "the condition").astype(BOOL)


def _always(condition: Tensor) -> bool:
    value = known.known_array(condition)
    return value is not None and bool(value)


@converts("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    condition = _condition(condition)
    if (value := known.known_array(condition)) is not None:
        return then_branch() if value else else_branch()
    choice = _Choice()
    while True:
        try:
            with suppress(_TraceAgainError):
                branches = (choice.traced(x) for x in (then_branch, else_branch))
                results = control.if_else(condition, *branches)
                return carried.refilled(choice.forms or (), results)
        except InputError as error:
            # A branch that does not fit these sizes does no harm until it is taken.
            failed_then = choice.current is then_branch
            ops.require_all(apply("not", condition) if failed_then else condition, str(error))
            return else_branch() if failed_then else then_branch()
        except UndecidedError:
            raise
        except UnsupportedError as error:
            deciding = sizes.free_of().union(
                *(x.free for x in known.known_elements(condition) or ())
            )
            names = sorted(repr(x.name) for x in deciding if isinstance(x, Symbol) and not x.serial)
            if not names:
                raise undecided(str(error), condition) from None
            advice = f"The branch depends on {' and '.join(names)}, which `shapes` can fix"
            raise undecided(f"{error}. {advice}", condition) from None


class _Choice:
    """The forms that can hold the results of both branches, as far as they have been traced."""

    def __init__(self) -> None:
        self.forms: list[Value] | None = None
        self.current: Subgraph | None = None

    def traced(self, branch: Subgraph) -> Callable[[], list[Tensor]]:
        def trace() -> list[Tensor]:
            self.current = branch
            values = [carried.packed(x) for x in branch()]
            found = [carried.emptied(x) for x in values]
            before = found if self.forms is None else self.forms
            if len(before) != len(found):
                raise FormatError(f"its branches have {len(before)} and {len(found)} outputs")
            self.forms = _widened(before, found, "an output")
            if len(carried.tensors_of(self.forms)) != len(carried.tensors_of(before)):
                raise _TraceAgainError
            return _filled(values, self.forms)

        return trace


def _widened(values: Sequence[Value], others: Sequence[Value], what: str) -> list[Value]:
    return [carried.widened(a, b, what) for a, b in zip(values, others, strict=True)]


def _filled(values: Sequence[Value], forms: Sequence[Value]) -> list[Tensor]:
    """The values' tensors. An empty sequence takes its items' rank from its form."""
    pairs = zip(values, forms, strict=True)
    return carried.tensors_of(carried.emptied(b) if isinstance(a, Listed) else a for a, b in pairs)


@converts("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Value, body: Subgraph
) -> list[Value]:
    trips = None if limit is None else known.known_sizes(limit)
    limit = constant(dtypes.highest(INT64), INT64) if limit is None else scalar_argument(limit, "M")
    traced = _Loop(body, constant(True) if condition is None else condition, initial)
    last, collected = traced.build(limit)
    if trips is not None and traced.never_breaks:
        collected = [ops.narrow(x, 0, 0, sizes.maximum(trips[0], 0)) for x in collected]
    return [*last, *collected]


class _Loop:
    """A collected value whose shape is known only inside the body is carried, as a sequence."""

    def __init__(self, body: Subgraph, condition: Tensor, initial: Sequence[Value]) -> None:
        self.body, self.condition, self.count = body, condition, len(initial)
        self.initial = [carried.packed(x) for x in initial]
        self.appended: list[int] = []
        self.never_breaks = False

    def build(self, limit: Tensor) -> tuple[list[Value], list[Tensor]]:
        while True:
            starts = carried.tensors_of(self.initial)
            with suppress(_TraceAgainError):
                results = control.loop(limit, _condition(self.condition), starts, self._step)
                break
        last, collected = carried.refilled(self.initial, results), results[len(starts) :]
        for position, items in sorted(zip(self.appended, last[self.count :], strict=True)):
            assert isinstance(items, Padded)
            collected.insert(position, sequences.stack(items, 0))
        return last[: self.count], collected

    def _step(self, iteration: Tensor, tensors: Sequence[Tensor]) -> control.Step:
        before = carried.refilled(self.initial, tensors)
        # The body runs only while the condition holds, so inside it that is a constant.
        holds = ops.full(self.condition.shape, True, BOOL)
        results = self.body(iteration, holds, *before[: self.count])
        if len(results) <= self.count:
            raise FormatError(
                f"its body has {len(results)} outputs for {self.count} carried values"
            )
        proceed, *collected = _tensors([results[0], *results[1 + self.count :]])
        self.never_breaks = _always(_condition(self.condition)) and _always(_condition(proceed))
        for position, x in enumerate(collected):
            if position not in self.appended and any(map(carried.is_local, x.shape)):
                self.appended.append(position)
                self.initial.append(Listed((), x.dtype))
                raise _TraceAgainError
        after = results[1 : 1 + self.count]
        for position, items in zip(self.appended, before[self.count :], strict=True):
            assert isinstance(items, Listed | Padded)
            after.append(sequences.insert(items, collected[position]))
        after = [carried.packed(x) for x in after]
        assumed = self.initial
        self.initial = _widened(assumed, [carried.emptied(x) for x in after], "a carried value")
        if any(a is not b for a, b in zip(assumed, self.initial, strict=True)):
            raise _TraceAgainError
        kept = [x for position, x in enumerate(collected) if position not in self.appended]
        return _condition(proceed), _filled(after, before), kept


def _move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    moved = order.pop(ops.normalize_axis(source, x.rank))
    order.insert(ops.normalize_axis(target, x.rank), moved)
    return x.transpose(order)


def _with_settings(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    axes = counted("axes", axes or zeros, len(zeros))
    return list(
        zip(tensors, axes, counted("directions", directions or zeros, len(zeros)), strict=True)
    )


@converts("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise FormatError(f"num_scan_inputs is {num_scan_inputs}, with {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    rows = [
        _move_axis(ops.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in _with_settings(scanned, scan_input_axes, scan_input_directions)
    ]
    results = ops.scan_slices(lambda *x: _tensors(body(*x)), states, rows)
    last, collected = results[: len(states)], results[len(states) :]
    return last + [
        _move_axis(ops.flip(x, 0) if backward else x, 0, axis)
        for x, axis, backward in _with_settings(collected, scan_output_axes, scan_output_directions)
    ]


@converts("Scan", since=8)
def scan_batched(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """In opset 8, every input and output has a batch axis in front."""
    if lengths is not None:
        raise UnsupportedError("'sequence_lens' is not supported. Export with opset 9 or later")

    def one_item(*item: Tensor) -> list[Tensor]:
        return scan(
            *item, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return ops.scan_slices(one_item, (), inputs)
