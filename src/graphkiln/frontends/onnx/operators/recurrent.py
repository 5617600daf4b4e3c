"""ONNX's recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphkiln import ops
from graphkiln.errors import FormatError, InputError
from graphkiln.frontends.common.arguments import choice
from graphkiln.frontends.common.contract import AttributeGroup, Rank3
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir import expr, scope
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply, tabulate
from graphkiln.ops.nn.recurrent import (
    Activation,
    Cell,
    GruCell,
    LstmCell,
    LstmGates,
    RnnCell,
    sigmoid,
    tanh,
)
from graphkiln.ops.precision import widened

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softplus": (partial(apply, "softplus"), ()),
    "softsign": (ops.softsign, ()),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (ops.thresholded_relu, (1.0,)),
    "elu": (ops.elu, (1.0,)),
    "hardsigmoid": (ops.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1.0, 1.0)),
}


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    function, defaults = choice("activations", name.lower(), _ACTIVATIONS)
    values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    return lambda x: function(x, *values)


@dataclass(frozen=True, kw_only=True)
class RecurrentAttributes(AttributeGroup):
    hidden_size: int = 0
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()

    def functions(self, *usual: str) -> list[list[Activation]]:
        """For each direction. A function that takes an alpha or a beta uses up the next one."""
        count, each = len(choice("direction", self.direction, _BACKWARDS)), len(usual)
        names = self.activations or usual * count
        if len(names) < count * each:
            raise FormatError(
                f"'activations' must hold {count * each} names, but holds {len(names)}"
            )
        supplies = [iter(self.activation_alpha), iter(self.activation_beta)]
        functions = [_activation(name, supplies) for name in names]
        return [functions[k * each : (k + 1) * each] for k in range(count)]

    def clipping(self, function: Activation) -> Activation:
        limit = self.clip
        return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))


def _part(x: Tensor, way: int) -> Tensor:
    """One direction's share of a tensor that holds all of them."""
    return widened(tabulate(x.shape[1:], lambda *at: x[way, *at]))


def _require_shape(name: str, x: Tensor | None, *shape: Size) -> None:
    if x is not None and x.rank != len(shape):
        raise InputError(f"'{name}' must have the shape {shape}, not {x.shape}")
    for found, wanted in zip(x.shape if x else (), shape, strict=False):
        scope.require_equal(found, wanted, f"'{name}' does not fit the layer's other inputs")


@dataclass(frozen=True)
class _Layer:
    """What the three operators have in common."""

    gates: int
    settings: RecurrentAttributes
    x: Tensor
    weights: Tensor
    recurrence: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    initial: Sequence[Tensor | None]

    def recurrence_of(self, way: int) -> Tensor:
        return _part(self.recurrence, way).transpose([1, 0])

    def biases_of(self, way: int) -> list[Tensor]:
        """The input's bias and the recurrence's."""
        width = self.weights.shape[1]
        if self.bias is None:
            return [tabulate([width], lambda _: expr.const(0, widened(self.x).dtype))] * 2
        return ops.split(_part(self.bias, way), 0, [width, width])

    def _time_first(self, x: Tensor) -> Tensor:
        if x.rank != 3:
            raise InputError(f"the input and the states need three axes, not the shape {x.shape}")
        return x.transpose([1, 0, 2]) if self.settings.layout else x

    def run(self, make_cell: Callable[[int], Cell], cell_adds_bias: bool = False) -> list[Tensor]:
        x, ways = widened(self._time_first(self.x)), _BACKWARDS[self.settings.direction]
        initial = [state and self._time_first(state) for state in self.initial]
        batch, hidden = x.shape[1], self.settings.hidden_size or self.recurrence.shape[-1]
        _require_shape("W", self.weights, len(ways), self.gates * hidden, x.shape[2])
        _require_shape("R", self.recurrence, len(ways), self.gates * hidden, hidden)
        _require_shape("B", self.bias, len(ways), 2 * self.gates * hidden)
        for name, state in zip(("initial_h", "initial_c"), initial, strict=False):
            _require_shape(name, state, len(ways), batch, hidden)
        zeros, results = tabulate([batch, hidden], lambda *_: expr.const(0, x.dtype)), []
        for way, backwards in enumerate(ways):
            first, second = self.biases_of(way)
            bias = first if cell_adds_bias else first + second
            projected = ops.gemm(x, _part(self.weights, way).transpose([1, 0]), bias)
            start = [_part(state, way) if state else zeros for state in initial]
            results.append(ops.recur(make_cell(way), projected, start, self.lengths, backwards))
        outputs, *last = (ops.stack(each, 0) for each in zip(*results, strict=True))
        outputs = outputs.transpose([2, 1, 0, 3] if self.settings.layout else [1, 0, 2, 3])
        return [y.astype(self.x.dtype) for y in (outputs, *map(self._time_first, last))]


@converts("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Rank3,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    settings: RecurrentAttributes,
) -> list[Tensor]:
    functions = settings.functions("Tanh")
    layer = _Layer(
        1, settings, x, weights=w, recurrence=r, bias=b, lengths=lengths, initial=[initial_h]
    )
    return layer.run(
        lambda way: RnnCell(layer.recurrence_of(way), settings.clipping(functions[way][0]))
    )


@converts("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Rank3,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    settings: RecurrentAttributes,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    functions = settings.functions("Sigmoid", "Tanh")
    layer = _Layer(
        3, settings, x, weights=w, recurrence=r, bias=b, lengths=lengths, initial=[initial_h]
    )

    def make_cell(way: int) -> Cell:
        gate, candidate = map(settings.clipping, functions[way])
        bias = layer.biases_of(way)[1]
        return GruCell(layer.recurrence_of(way), bias, gate, candidate, bool(linear_before_reset))

    return layer.run(make_cell, cell_adds_bias=True)


@converts("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Rank3,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    settings: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    functions = settings.functions("Sigmoid", "Tanh", "Tanh")
    layer = _Layer(
        4,
        settings,
        x,
        weights=w,
        recurrence=r,
        bias=b,
        lengths=lengths,
        initial=[initial_h, initial_c],
    )
    _require_shape("P", p, len(functions), 3 * r.shape[-1])

    def make_cell(way: int) -> Cell:
        *inner, output = functions[way]
        gate, candidate = map(settings.clipping, inner)
        peepholes = ops.split(_part(p, way), 0, [r.shape[-1]] * 3) if p else ()
        gates = LstmGates(peepholes, gate, candidate, output, coupled=bool(input_forget))
        return LstmCell(layer.recurrence_of(way), gates)

    return layer.run(make_cell)
