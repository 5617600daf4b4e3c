"""The model's own checks. One that fails is an InputError with its message."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.values import Text, Value, tensors
from graphkiln.ir.dtypes import is_integer
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor, apply

# A failed check reports this many sizes at most.
_MOST_SIZES = 4


def _described(data: Sequence[Value], summarize: int) -> list[str | Size]:
    """Texts, constants and sizes are shown. Other data is gone when the error is raised."""
    parts: list[str | Size] = []
    room = _MOST_SIZES
    for value in data:
        shown: Sequence[str | Size] = ["..."]
        if isinstance(value, Text):
            shown = [value.text]
        elif isinstance(value, Tensor) and value.value is not None:
            shown = list(map(str, value.value.flat[: max(summarize, 1)]))
            if value.value.size > len(shown):
                shown.append("...")
        elif isinstance(value, Tensor) and is_integer(value.dtype):
            found = known.known_sizes(value) or ()
            if found and (count := sum(not isinstance(n, int) for n in found)) <= room:
                shown, room = found, room - count
        parts += (part for item in shown for part in (" ", item))
    return parts


@converts("Assert")
def assert_(
    condition: Value, *data: Value, summarize: int = 3, wanted: Sequence[int]
) -> list[Value]:
    ops.assert_all(tensors([condition])[0], "assertion failed:", *_described(data, summarize))
    return []


@converts("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Tensor, *, message: str) -> Tensor:
    ops.assert_all(apply("lt", apply("abs", x), float("inf")), message, ": found NaN or infinity")
    return x
