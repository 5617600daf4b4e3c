"""Read the inputs that a model passes as tensors but that are really sizes, axes or settings."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args

import numpy as np

from graphkiln import ops
from graphkiln.errors import FormatError
from graphkiln.ir import limits
from graphkiln.ir.eval import known
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor

T = TypeVar("T")


def size_argument(tensor: Tensor, what: str) -> Size:
    return ops.read_sizes(ops.as_scalar(tensor, what))[0]


def array_argument(tensor: Tensor, what: str) -> np.ndarray[Any, Any]:
    array = known.known_array(tensor)
    if array is None:
        raise undecided(
            f"'{what}' must be known at compile time, but depends on the model's inputs. "
            "Make it a constant, or fix the sizes that it comes from with `shapes`",
            tensor,
        )
    return array


def ints_argument(tensor: Tensor, what: str) -> list[int]:
    array = array_argument(tensor, what)
    limits.require_within(array.size, limits.MOST_ITEMS, f"values in '{what}'")
    return [int(value) for value in array.flat]


def counted(what: str, values: Sequence[T], count: int) -> Sequence[T]:
    if len(values) != count:
        raise FormatError(f"'{what}' must hold {count} values, but holds {len(values)}")
    return values


def choice(attribute: str, value: str, meanings: Mapping[str, T]) -> T:
    """What an attribute means, out of the few values that it may have."""
    if value not in meanings:
        raise FormatError(f"'{attribute}' is {value!r}, but must be one of {', '.join(meanings)}")
    return meanings[value]


def one_of(attribute: str, value: str, literal: object) -> None:
    """Demand that an attribute has one of the values of a `Literal` type."""
    choice(attribute, value, dict.fromkeys(get_args(literal)))
