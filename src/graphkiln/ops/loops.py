"""Loops over the slices of tensors."""

from collections.abc import Callable, Sequence

from graphkiln.errors import InputError
from graphkiln.ir import control, scope
from graphkiln.ir.tensor import Tensor, constant
from graphkiln.ops.creation import size_scalar
from graphkiln.ops.indexing import gather
from graphkiln.ops.views import narrow


def scan_slices(
    step: Callable[..., Sequence[Tensor]], states: Sequence[Tensor], sequences: Sequence[Tensor]
) -> list[Tensor]:
    """Run `step(*states, *slices)` along the first axis of `sequences`.

    It gives the new states, then values to collect. The result is the last states, then each
    collected value stacked on a new first axis.
    """
    if min((x.rank for x in sequences), default=0) == 0:
        raise InputError("a scan needs at least one tensor, and an axis in each to go along")
    length = sequences[0].shape[0]
    for sequence in sequences[1:]:
        length = scope.require_equal(length, sequence.shape[0], "the sequences' lengths must agree")

    def body(iteration: Tensor, carried: Sequence[Tensor]) -> control.Step:
        results = step(*carried, *(gather(sequence, iteration) for sequence in sequences))
        if len(results) < len(states):
            raise InputError(f"its body has {len(results)} outputs for {len(states)} states")
        return constant(True), results[: len(states)], results[len(states) :]

    results = control.loop(size_scalar(length), constant(True), states, body)
    return results[: len(states)] + [narrow(x, 0, 0, length) for x in results[len(states) :]]
