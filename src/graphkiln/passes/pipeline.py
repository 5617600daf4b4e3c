"""The order of the passes."""

from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.decisions import Decisions
from graphkiln.ir import scope
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.graph import Graph
from graphkiln.ir.verify import VerificationError, verify
from graphkiln.passes.boundaries import isolate_results
from graphkiln.passes.fusion import fuse
from graphkiln.passes.half_precision import widen_halves
from graphkiln.passes.layout import assign_layouts
from graphkiln.passes.limits import refuse_vast_tensors
from graphkiln.passes.reductions import split_reductions
from graphkiln.passes.rewrites import rewrites
from graphkiln.passes.sharpen import sharpen_sizes


def run_passes(
    graph: Graph,
    decisions: Decisions,
    optimize: bool,
    after_each: Callable[[str, Graph], None],
    lowering: Sequence[tuple[str, Callable[[Graph], None]]] = (),
    keep_halves: bool = False,
) -> Graph:
    """Make a graph ready for a back end, whose own passes are `lowering`. The graph is modified.

    With `keep_halves`, 16-bit floats stay in 16 bits between operators.
    """
    if not keep_halves:
        with scope.building(graph):
            widen_halves(graph)
        after_each("half_precision", graph)
    graph = sharpen_sizes(graph)
    after_each("sizes", graph)
    estimate = Estimate.of(graph)
    passes: list[tuple[str, Callable[[Graph], None]]] = [
        *rewrites(decisions, optimize),
        ("layouts", partial(assign_layouts, estimate=estimate, decisions=decisions)),
        ("reductions", partial(split_reductions, estimate=estimate)),
        *lowering,
        *[("fusion", partial(fuse, estimate=estimate, decisions=decisions))] * optimize,
        ("boundaries", isolate_results),
        ("limits", refuse_vast_tensors),
    ]
    for name, run in passes:
        for part in graph.nested():
            with scope.building(part):
                run(part)
        after_each(name, graph)
    return graph


def verifying(
    after_each: Callable[[str, Graph], None], imported: Graph
) -> Callable[[str, Graph], None]:
    """Verifies a graph now. The result does so after a pass, once `after_each` has seen it."""

    def observe(name: str, graph: Graph) -> None:
        after_each(name, graph)
        try:
            verify(graph)
        except VerificationError as error:
            raise VerificationError(f"after the pass '{name}': {error}") from None

    verify(imported)
    return observe
