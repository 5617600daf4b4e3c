"""Calls, branches and loops, and the nodes that only hand a value on."""

from collections.abc import Sequence
from functools import partial

from graphkiln import ops
from graphkiln.errors import FormatError, InputError
from graphkiln.frontends.tensorflow.graph.attributes import Array, PartialShape
from graphkiln.frontends.tensorflow.registry import Subgraph, converts
from graphkiln.frontends.tensorflow.translation import control
from graphkiln.frontends.tensorflow.translation.loops import WhileLoop
from graphkiln.frontends.tensorflow.translation.values import Value, stored, tensors
from graphkiln.ir import scope
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.eval import known
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.signal.complex_numbers import Complex


@converts("Const", "HostConst")
def const(*, value: Array) -> Tensor | Complex:
    return stored(value)


@converts("Identity", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient", "DeepCopy")
@converts("GuaranteeConst", "ReadVariableOp", "Exit")
def identity(x: Value, *, wanted: Sequence[int]) -> Value:
    return x


@converts("PlaceholderWithDefault")
def default(x: Value, *, shape: PartialShape = None) -> Value:
    return x


@converts("Print")
def print_(
    x: Value, *shown: Value, first_n: int = -1, summarize: int = 3, wanted: Sequence[int]
) -> Value:
    return x


@converts("IdentityN")
def identities(*values: Value, wanted: Sequence[int]) -> Sequence[Value]:
    return values


@converts("EnsureShape", partwise=True)
def ensure_shape(x: Tensor, *, shape: PartialShape) -> Tensor:
    if shape is not None and len(shape) != x.rank:
        raise InputError(f"a tensor of shape {x.shape} must have its declared shape {shape}")
    for axis, size in enumerate(shape or ()):
        if size is not None:
            scope.require_equal(x.shape[axis], size, f"axis {axis} must have its declared size")
            x = ops.narrow(x, axis, 0, size)
    return x


@converts("Switch", outputs="output_false output_true")
def switch(x: Value, *, wanted: Sequence[int]) -> list[Value]:
    """Passes the value on: the enclosing `If` or `While` now makes the choice."""
    return [x, x]


@converts("PartitionedCall", "StatefulPartitionedCall")
def call(*arguments: Value, f: Subgraph, wanted: Sequence[int]) -> dict[int, Value]:
    return dict(zip(wanted, f.results(arguments, wanted), strict=True))


def _truth(value: Value) -> Tensor:
    """A tensor that is not a scalar is true unless it is empty."""
    (condition,) = tensors([value])
    return (ops.size_scalar(condition.size) if condition.rank else condition).astype(BOOL)


def _only_asserts(branch: Subgraph, wanted: Sequence[int]) -> bool:
    refs = branch.assertions(branch.refs(wanted))
    nodes = branch.body.needed(refs, branch.body.parameters)
    return all(node.op in ("Assert", "Const", "Identity", "Switch") for node in nodes)


def _assert_unless(
    skipped: Tensor, branch: Subgraph, arguments: Sequence[Value], wanted: Sequence[int]
) -> None:
    if (decided := known.known_array(skipped)) is not None and decided.item():
        return
    for ref in branch.assertions(branch.refs(wanted)):
        given, inputs = branch.given(arguments), branch.body.node(ref.node).inputs
        given |= zip(inputs, branch.compute(given, inputs), strict=True)
        for condition in inputs[:1]:
            given[condition] = apply("or", skipped, tensors([given[condition]])[0].astype(BOOL))
        branch.checked(given, [], [ref])


@converts("If", "StatelessIf")
def if_(
    condition: Value,
    *arguments: Value,
    then_branch: Subgraph,
    else_branch: Subgraph,
    wanted: Sequence[int],
) -> dict[int, Value]:
    truth, sides = _truth(condition), (then_branch, else_branch)
    if any(x.assertions(x.refs(wanted)) for x in sides) and all(
        _only_asserts(x, wanted) for x in sides
    ):
        # This is how `tf.Assert` is written. Without the branch, one on sizes is an entry check.
        for side, skipped in zip(sides, (apply("not", truth), truth), strict=True):
            _assert_unless(skipped, side, arguments, wanted)
        branches = [partial(x.compute, x.given(arguments), x.refs(wanted)) for x in sides]
    else:
        branches = [partial(x.results, arguments, wanted) for x in sides]
    return dict(zip(wanted, control.choose(truth, *branches), strict=True))


@converts("Case", "StatelessCase")
def case(
    index: Value, *arguments: Value, branches: Sequence[Subgraph], wanted: Sequence[int]
) -> dict[int, Value]:
    """An index out of range takes the last branch."""
    if not branches:
        raise FormatError("it has no branches")
    chosen = ops.as_scalar(tensors([index])[0], "branch_index")

    def starting_at(k: int) -> list[Value]:
        own = partial(branches[k].results, arguments, wanted)
        if k == len(branches) - 1:
            return own()
        return control.choose(apply("eq", chosen, k), own, partial(starting_at, k + 1))

    return dict(zip(wanted, starting_at(0), strict=True))


@converts("While", "StatelessWhile")
def while_(
    *initial: Value, cond: Subgraph, body: Subgraph, wanted: Sequence[int]
) -> dict[int, Value]:
    return WhileLoop(cond, body, initial, wanted).results()
