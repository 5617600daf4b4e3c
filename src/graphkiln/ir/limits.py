"""What a model may ask of the compiler. docs/deployment.md states each limit.

All lie far above real models. They keep a small file from a stranger from costing hours or all the
memory there is.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from graphkiln.errors import UnsupportedError

Part = TypeVar("Part", bound=Hashable)

MOST_NODES = 1_000_000
MOST_NESTING = 30
MOST_RANK = 32
# A body is traced again whenever its shapes widen, which multiplies from level to level.
MOST_TRACES = 10_000
# Of a list of sizes or axes, and of the pieces that one node cuts a tensor into.
MOST_ITEMS = 65_536
# Of a tensor that a file gives by a few values and a shape.
MOST_IMPLIED_ELEMENTS = 2**28


def require_within(count: int, most: int, what: str) -> None:
    if count > most:
        raise UnsupportedError(f"{count:,} {what} are more than graphkiln's limit of {most:,}")


def pieces(count: int) -> range:
    """Those that a node cuts a tensor into, where the model says how many."""
    require_within(count, MOST_ITEMS, "pieces")
    return range(count)


def require_bounded(root: Part, contents: Callable[[Part], tuple[int, Iterable[Part]]]) -> None:
    """Count a model's nodes and levels as if every call were replaced by its function.

    `contents` gives the number of a part's own nodes, and the bodies and functions that they use.
    A function that calls itself is left to the front end.
    """
    measured: dict[Part, tuple[int, int]] = {}

    def measure(part: Part, level: int) -> tuple[int, int]:
        require_within(level, MOST_NESTING, "levels of functions, branches and loops")
        if part not in measured:
            measured[part] = 0, 0
            nodes, inner = contents(part)
            require_within(nodes, MOST_NODES, "nodes")
            found = [measure(each, level + 1) for each in inner]
            depth = max((depth + 1 for _, depth in found), default=0)
            measured[part] = nodes + sum(count for count, _ in found), depth
        return measured[part]

    nodes, depth = measure(root, 0)
    require_within(depth, MOST_NESTING, "levels of functions, branches and loops")
    require_within(nodes, MOST_NODES, "nodes, with every function written out,")
