"""The passes that rewrite a graph before its layouts and kernels are chosen, in their order."""

from collections.abc import Callable
from functools import partial

from graphkiln.decisions import Decisions
from graphkiln.ir.graph import Graph
from graphkiln.passes.algebra import simplify
from graphkiln.passes.attention import recognise_attention
from graphkiln.passes.composites import expand_composites
from graphkiln.passes.constants import fold_constants
from graphkiln.passes.linear import merge_linear_maps
from graphkiln.passes.narrow import narrow
from graphkiln.passes.patterns import recognise_patterns
from graphkiln.passes.quantized import keep_narrow
from graphkiln.passes.scales import fold_padding, fold_scales
from graphkiln.passes.siblings import merge_siblings
from graphkiln.passes.subexpressions import merge_common
from graphkiln.passes.views import compose_views


def tidy(graph: Graph) -> None:
    """The form that the other passes expect: no views in expressions, and nothing done twice."""
    compose_views(graph)
    fold_constants(graph)
    # A constant that only repeats itself has become a view.
    compose_views(graph)
    merge_common(graph)


def rewrites(decisions: Decisions, optimize: bool) -> list[tuple[str, Callable[[Graph], None]]]:
    """Each pass changes one graph in place, and leaves the graphs inside it alone."""
    if not optimize:
        return [
            ("composites", expand_composites),
            ("views", compose_views),
            ("constants", fold_constants),
            ("views", compose_views),
        ]
    return [
        ("quantized", keep_narrow),
        ("tidy", tidy),
        ("patterns", recognise_patterns),
        ("attention", recognise_attention),
        ("composites", expand_composites),
        ("padding", fold_padding),
        ("tidy", tidy),
        ("algebra", simplify),
        ("views", compose_views),
        ("narrow", narrow),
        ("tidy", tidy),
        ("linear", partial(merge_linear_maps, decisions=decisions)),
        ("scales", fold_scales),
        ("views", compose_views),
        ("siblings", partial(merge_siblings, decisions=decisions)),
        ("tidy", tidy),
    ]
