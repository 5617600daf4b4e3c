"""Recurrent layers. A cell is one step; `recur` runs it over a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from graphkiln.ir import build, control, scope
from graphkiln.ir.eval.known import from_sizes
from graphkiln.ir.tensor import Tensor, apply, constant, tabulate
from graphkiln.ops.elementwise import where
from graphkiln.ops.indexing.gather_scatter import checked_lengths
from graphkiln.ops.linalg.linear import matmul
from graphkiln.ops.views import broadcast_to, flip, narrow, split

Activation = Callable[[Tensor], Tensor]


class Cell(Protocol):
    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """The next state, output first, from the input's share of the gates: [batch, gates]."""


@dataclass(frozen=True)
class PlainCell:
    recurrence: Tensor
    """[hidden, hidden]"""
    activation: Activation

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [self.activation(projected + matmul(state[0], self.recurrence))]


@dataclass(frozen=True)
class GruCell:
    recurrence: Tensor
    """[hidden, 3 * hidden]: for the update gate, the reset gate and the candidate."""
    bias: Tensor
    """[3 * hidden], added to the product with `recurrence`."""
    gate: Activation
    candidate: Activation
    reset_after: bool
    """Whether the reset gate applies to the product with `recurrence`, or to the state before."""

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (hidden,) = state
        n = hidden.shape[1]

        def recurrent(source: Tensor, first: int, count: int) -> Tensor:
            weights = narrow(self.recurrence, 1, first * n, count * n)
            return matmul(source, weights) + narrow(self.bias, 0, first * n, count * n)

        given_gates, given = split(projected, 1, [2 * n, n])
        products = recurrent(hidden, 0, 3 if self.reset_after else 2)
        update, reset = split(self.gate(given_gates + narrow(products, 1, 0, 2 * n)), 1, [n, n])
        if self.reset_after:
            recalled = reset * narrow(products, 1, 2 * n, n)
        else:
            recalled = recurrent(reset * hidden, 2, 1)
        return [(1 - update) * self.candidate(given + recalled) + update * hidden]


@dataclass(frozen=True)
class LstmCell:
    recurrence: Tensor
    """[hidden, 4 * hidden]: for the input, output and forget gates, and the candidate."""
    peepholes: Tensor | None
    """[3 * hidden], for the gates in the same order."""
    gate: Activation
    candidate: Activation
    output: Activation
    coupled: bool = False
    """Whether the forget gate is one minus the input gate."""

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        hidden, memory = state
        n = hidden.shape[1]
        sums = split(projected + matmul(hidden, self.recurrence), 1, [n] * 4)

        def gate(k: int, seen: Tensor) -> Tensor:
            if self.peepholes is None:
                return self.gate(sums[k])
            return self.gate(sums[k] + split(self.peepholes, 0, [n] * 3)[k] * seen)

        admit = gate(0, memory)
        keep = 1 - admit if self.coupled else gate(2, memory)
        memory = keep * memory + admit * self.candidate(sums[3])
        return [gate(1, memory) * self.output(memory), memory]


def recur(
    cell: Cell,
    projected: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None = None,
    backwards: bool = False,
) -> list[Tensor]:
    """The outputs, [steps, batch, hidden], and then the last state.

    `projected` is the input times its weights, [steps, batch, gates], which needs no loop. Steps
    beyond a batch's length leave its state alone and give zeros; a length of 0 gives a zero state
    too, as in ONNX Runtime.
    """
    steps, batch, _ = projected.shape
    if lengths is not None:
        scope.require_equal(lengths.size, batch, "there must be one length for each batch")
        lengths = checked_lengths(lengths.reshape([batch, 1]), steps)
        initial = [where(apply("eq", lengths, 0), 0, state) for state in initial]

    def step(iteration: Tensor, state: Sequence[Tensor]) -> control.Step:
        time = steps - 1 - iteration if backwards else iteration
        row = build.clamped_index(time[()], steps)
        given = tabulate(projected.shape[1:], lambda *at: projected[row, *at])
        pairs = zip(cell.step(given, state), state, strict=True)
        following = [broadcast_to(new, old.shape) for new, old in pairs]
        if lengths is None:
            return constant(True), following, following[:1]
        real = apply("lt", time, lengths)
        kept = [where(real, new, old) for new, old in zip(following, state, strict=True)]
        return constant(True), kept, [where(real, following[0], 0)]

    *last, outputs = control.loop(from_sizes([steps]), constant(True), initial, step)
    # The loop never stops early, so its count of results is the count of steps.
    outputs = tabulate((steps, *outputs.shape[1:]), lambda *at: outputs[at])
    return [flip(outputs, 0) if backwards else outputs, *last]
