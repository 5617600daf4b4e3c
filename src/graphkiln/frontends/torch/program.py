"""What `torch.export` and `torch.compile` both come down to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node


@dataclass(frozen=True)
class Program:
    """A graph of ATen operators that changes no tensor in place."""

    module: GraphModule
    inputs: Mapping[str, Node]
    weights: Mapping[Node, Any]
    """The placeholders whose values are known: tensors, numbers and settings."""
    outputs: Mapping[str, Any]
    """Nodes or numbers."""
    ranges: Mapping[Any, Any] = field(default_factory=dict)
    """The bounds of SymPy expressions in the sizes."""
    guards: Sequence[str] = ()
    """What else tracing assumed of the sizes, as Python expressions."""
    orders: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For the inputs and outputs that are passed transposed, their axes as they lie in memory."""
    root: str = ""
    """The path of the user's module within the one that was traced."""
