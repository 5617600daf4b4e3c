"""Loop variables, and indices that come from data, as both code generators treat them."""

from graphkiln.ir import sizes
from graphkiln.ir.sizes import Index, Size
from graphkiln.runtime.format.manifest import CheckText


def runs_at_most_once(variable: Size) -> bool:
    """Nothing may be hoisted from such a loop: its loads only seem invariant, and may not run."""
    return isinstance(variable, Index) and sizes.interval(variable.extent)[1] <= 1


def out_of_range_text(node: str) -> CheckText:
    way_out = f" (node '{node}'). Check the values of the inputs."
    return CheckText(("index ", " is out of range for an axis of size ", way_out))
