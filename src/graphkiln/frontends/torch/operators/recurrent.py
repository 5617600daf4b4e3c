"""The recurrent layers, as loops rather than step by step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from graphkiln import ops
from graphkiln.frontends.torch.operators.linear import linear
from graphkiln.frontends.torch.registry import converts
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.nn.recurrent import Cell, GruCell, LstmCell, LstmGates, RnnCell, sigmoid, tanh
from graphkiln.ops.precision import widened

# For each gate of our cells, its place among PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _one_way(
    kind: str, x: Tensor, start: list[Tensor], given: Sequence[Tensor], biased: bool, back: bool
) -> list[Tensor]:
    def reordered(part: Tensor) -> Tensor:
        order = _GATES[kind]
        gates = ops.split(widened(part), 0, [part.shape[0] // len(order)] * len(order))
        return ops.concat([gates[k] for k in order], 0)

    zeros = ops.full(given[0].shape[:1], 0, x.dtype)
    biases = given[2:4] if biased else (zeros, zeros)

    recurrence = ops.transpose(reordered(given[1]))
    cell: Cell
    if kind == "gru":
        cell = GruCell(recurrence, reordered(biases[1]), sigmoid, tanh, reset_after=True)
    elif kind == "lstm":
        projection = ops.transpose(widened(given[-1])) if len(given) % 2 else None
        cell = LstmCell(recurrence, LstmGates(), projection)
    else:
        cell = RnnCell(recurrence, tanh if kind == "rnn_tanh" else ops.relu)
    bias = reordered(biases[0]) if kind == "gru" else reordered(biases[0]) + reordered(biases[1])
    return ops.recur(cell, linear(x, reordered(given[0]), bias), start, backwards=back)


def _layers(
    kind: str,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    depth: int,
    _dropout: float,
    _training: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    states = [initial] if isinstance(initial, Tensor) else initial
    x, ways, last = widened(x).transpose(order), 2 if both_ways else 1, []
    each = len(weights) // (depth * ways)
    for layer in range(depth):
        outputs = []
        for way in range(ways):
            k = layer * ways + way
            start = [widened(ops.squeeze(ops.narrow(state, 0, k, 1), [0])) for state in states]
            own = weights[k * each : (k + 1) * each]
            output, *final = _one_way(kind, x, start, own, biased, bool(way))
            outputs.append(output)
            last.append(final)
        x = ops.concat(outputs, 2)
    return [x.transpose(order), *(ops.stack(state, 0) for state in zip(*last, strict=True))]


for _kind in _GATES:
    converts(f"{_kind}.input")(partial(_layers, _kind))

# PyTorch finds the shapes of its own operators by unrolling them, which fixes the length.
torch.library.define(
    "graphkiln::recur",
    "(str kind, Tensor x, Tensor[] initial, Tensor[] weights, bool biased, int num_layers, "
    "float dropout, bool train, bool both_ways, bool batch_first) -> Tensor[]",
)
converts(torch.ops.graphkiln.recur.default)(_layers)


def _shapes(_: str, x: Any, initial: Sequence[Any], *settings: Any) -> list[Any]:
    width = initial[0].shape[2] * (2 if settings[-2] else 1)
    return [
        x.new_empty((*x.shape[:2], width)),
        *(state.new_empty(state.shape) for state in initial),
    ]


torch.library.register_fake("graphkiln::recur", _shapes)


class RecurrentLayersAsOps(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, the recurrent layers are traced as one operator of ours."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = next((name for name in _GATES if function is getattr(torch, name)), None)
        # The other overload takes packed sequences.
        if kind is None or kwargs or not isinstance(args[3], bool):
            return function(*args, **kwargs or {})
        initial = list(args[1]) if kind == "lstm" else [args[1]]
        return tuple(torch.ops.graphkiln.recur(kind, args[0], initial, *args[2:]))
