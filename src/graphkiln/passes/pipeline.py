"""The order of the passes."""

from collections.abc import Callable, Sequence
from functools import partial

from graphkiln.decisions import Decisions
from graphkiln.ir import scope
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.graph import Graph
from graphkiln.passes.boundaries import isolate_results
from graphkiln.passes.fusion import fuse
from graphkiln.passes.layout import assign_layouts
from graphkiln.passes.limits import refuse_vast_tensors
from graphkiln.passes.reductions import split_reductions
from graphkiln.passes.rewrites import rewrites
from graphkiln.passes.sharpen import sharpen_sizes
from graphkiln.passes.spill import spill_constants


def run_passes(
    graph: Graph,
    decisions: Decisions,
    optimize: bool,
    after_each: Callable[[str, Graph], None],
    lowering: Sequence[tuple[str, Callable[[Graph], None]]] = (),
) -> Graph:
    """Use up a graph to make one that is ready for a back end, whose own passes are `lowering`."""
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
    spill_constants(graph)
    return graph
