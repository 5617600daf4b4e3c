"""The passes that rewrite a graph before its layouts and kernels are chosen, in their order."""

from collections.abc import Callable

from graphkiln.decisions import Decisions
from graphkiln.ir.graph import Graph
from graphkiln.passes.composites import expand_composites
from graphkiln.passes.constants import fold_constants
from graphkiln.passes.subexpressions import merge_common
from graphkiln.passes.views import compose_views


def tidy(graph: Graph) -> None:
    compose_views(graph)
    fold_constants(graph)
    merge_common(graph)


def rewrites(decisions: Decisions, optimize: bool) -> list[tuple[str, Callable[[Graph], None]]]:
    """Each pass changes one graph in place, and leaves the graphs inside it alone."""
    if not optimize:
        return [
            ("composites", expand_composites),
            ("views", compose_views),
            ("constants", fold_constants),
        ]
    return [("tidy", tidy), ("composites", expand_composites), ("tidy", tidy)]
