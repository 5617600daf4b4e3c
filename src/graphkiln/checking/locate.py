"""Find the first node whose result differs."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from graphkiln.checking.difference import Difference
from graphkiln.errors import GraphkilnError


@dataclass(frozen=True)
class Step:
    """A node of any framework's graph, with the tensors that it reads and gives."""

    name: str
    operator: str
    reads: Sequence[str]
    results: Sequence[str]


@dataclass(frozen=True)
class Trial:
    """One compilation, run and compared. `kernels` holds each kernel's nodes."""

    differences: Mapping[str, Difference]
    kernels: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Culprit:
    """`only_when_fused` if the difference goes away once every tensor is made an output.

    `kernel_nodes` shared a kernel with the node in the compilation that showed the difference.
    """

    node: str
    operator: str
    difference: Difference
    only_when_fused: bool
    kernel_nodes: tuple[str, ...]


def locate(
    nodes: Sequence[Step],
    tensors: Container[str],
    first: Trial,
    attempt: Callable[[Sequence[str]], Trial],
) -> Culprit | None:
    """`nodes` lead to the outputs that differ in `first`, producers first.

    `attempt` compiles the model with some tensors as its outputs. An output cannot be fused away,
    so exposing them all may hide the fault. The search then cuts the model short instead, which
    leaves all that comes before the cut as it was.
    """
    wrong = {name for name, x in first.differences.items() if not x.agrees}
    producers = {
        name: node for node in nodes for name in node.results if name in tensors or name in wrong
    }
    if not (end := next((name for name in producers if name in wrong), None)):
        return None

    vanished = False
    with suppress(GraphkilnError):
        exposed = attempt(list(producers))
        vanished = exposed.differences[end].agrees
        if not vanished:
            suspects = _ancestry(nodes)[end]
            earliest = next(
                name
                for bit, name in enumerate(_results(nodes))
                if suspects >> bit & 1 and name in producers
                if not exposed.differences[name].agrees
            )
            return _culprit(producers[earliest], earliest, exposed, only_when_fused=False)

    end, trial = _bisect(nodes, producers, end, first, attempt)
    return _culprit(producers[end], end, trial, only_when_fused=vanished)


def _bisect(
    nodes: Sequence[Step],
    usable: Container[str],
    end: str,
    trial: Trial,
    attempt: Callable[[Sequence[str]], Trial],
) -> tuple[str, Trial]:
    """A tensor that differs when the model ends there, while those before it do not."""
    ancestry = _ancestry(nodes)
    bits = {name: 1 << bit for bit, name in enumerate(_results(nodes)) if name in usable}
    suspects = ancestry[end] & sum(bits.values()) & ~bits[end]
    while suspects:
        middle = min(
            (name for name, bit in bits.items() if bit & suspects),
            key=lambda x: abs(2 * (ancestry[x] & suspects).bit_count() - suspects.bit_count()),
        )
        suspects &= ~bits[middle]
        with suppress(GraphkilnError):
            cut = attempt([middle])
            if cut.differences[middle].agrees:
                suspects &= ~ancestry[middle]
            else:
                end, trial = middle, cut
                suspects &= ancestry[middle]
    return end, trial


def _results(nodes: Sequence[Step]) -> list[str]:
    return [name for node in nodes for name in node.results]


def _ancestry(nodes: Sequence[Step]) -> dict[str, int]:
    """For each of `_results`, itself and those that it depends on, as bits by position."""
    ancestry: dict[str, int] = {}
    for node in nodes:
        before = 0
        for name in node.reads:
            before |= ancestry.get(name, 0)
        for name in node.results:
            ancestry[name] = before | 1 << len(ancestry)
    return ancestry


def _culprit(node: Step, tensor: str, trial: Trial, *, only_when_fused: bool) -> Culprit:
    name = node.name
    fused = (x for kernel in trial.kernels if name in kernel for x in kernel if x != name)
    return Culprit(
        name, node.operator, trial.differences[tensor], only_when_fused, tuple(dict.fromkeys(fused))
    )
