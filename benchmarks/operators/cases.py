"""The register of generators, and the cases that a seed draws from them."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from benchmarks.operators import generators
from benchmarks.operators.draw import Draw

# It adds nodes and inputs to the draw, and gives the outputs.
Generator = Callable[[Draw], str | Sequence[str]]

_KINDS: dict[str, tuple[Generator, int]] = {}


def draws(copies: int) -> Callable[[Generator], Generator]:
    """Registers a kind of case. Its family is the name of its module."""

    def register(generator: Generator) -> Generator:
        family = generator.__module__.rpartition(".")[2]
        _KINDS[f"{family}/{generator.__name__}"] = generator, copies
        return generator

    return register


@dataclass(frozen=True)
class Drawn:
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    description: str


@dataclass(frozen=True)
class Case:
    """With `is_open` at None, the seed decides whether its sizes are open."""

    kind: str
    copy: int
    seed: int
    is_open: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.copy}"

    def draw(self) -> Drawn:
        draw = Draw(self.seed, self.kind, self.copy, self.is_open)
        outputs = _KINDS[self.kind][0](draw)
        model = draw.model([outputs] if isinstance(outputs, str) else outputs)
        return Drawn(model, draw.feeds, draw.describe())


def cases(
    seed: int, patterns: Sequence[str] = (), times: int = 1, is_open: bool | None = None
) -> list[Case]:
    """Those whose names match any of the regular expressions, or all if there are none."""
    for module in pkgutil.iter_modules(generators.__path__, f"{generators.__name__}."):
        importlib.import_module(module.name)
    every = (
        Case(kind, copy, seed, is_open)
        for kind, (_, copies) in _KINDS.items()
        for copy in range(copies * times)
    )
    return [x for x in every if not patterns or any(re.search(p, x.name) for p in patterns)]
