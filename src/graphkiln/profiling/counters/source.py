"""What every source of counters is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from graphkiln.profiling.runs import Figures, Run

Basis = Literal["measured", "simulated", "computed"]


@dataclass(frozen=True)
class CounterSource:
    """`counters` says what each one that it can give is made of; `obstacles` says why others lack.

    `count` gives the named counters for each of a run's launches, with NaN for what is not known.
    """

    name: str
    basis: Basis
    counters: Mapping[str, str]
    count: Callable[[Run, Sequence[str]], Mapping[str, Figures]]
    obstacles: Mapping[str, str] = field(default_factory=dict)
