"""Working through a tensor a piece at a time. In float64, a copy of all of it can be 8 times it."""

from collections.abc import Iterator

from graphkiln.runtime.feeds import Array

_ELEMENTS = 2**16


def chunks(array: Array) -> Iterator[Array]:
    """Flat runs of the elements in C order, which are views if the array is dense."""
    flat = array.reshape(-1)
    return (flat[start : start + _ELEMENTS] for start in range(0, flat.size, _ELEMENTS))
