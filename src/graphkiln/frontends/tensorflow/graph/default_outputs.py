"""Which tensors of a graph are its outputs, when nothing says so."""

from graphkiln.frontends.tensorflow.graph.nodes import Body, Node, Ref
from graphkiln.frontends.tensorflow.operators import OUTPUT_NAMES, WRITERS
from graphkiln.frontends.tensorflow.reading.messages import TYPE_NAMES
from graphkiln.ir import limits

_NOT_OUTPUTS = """
    NoOp Assert PrintV2 StringFormat Save Restore MergeV2Checkpoints ControlTrigger Placeholder
    Enter Switch TensorArrayClose DisableCopyOnRead
"""
_WITHOUT_RESULTS = (*WRITERS, *_NOT_OUTPUTS.split())
_READERS = ("Switch", "PlaceholderWithDefault")
# Their other outputs serve only training.
_FIRST_ONLY = ("FusedBatchNorm", "SoftmaxCross", "SparseSoftmaxCross")


def _output_count(node: Node) -> int:
    if node.op.endswith(("Call", "If", "Case", "While", "IdentityN")):
        types = node.attribute("Tout", node.attribute("T", ()))
        return len(types) if isinstance(types, tuple) else 1
    if node.op in OUTPUT_NAMES and not node.op.startswith(_FIRST_ONLY):
        return len(OUTPUT_NAMES[node.op])
    counts = (node.attribute(name) for name in ("num", "num_split", "num_partitions"))
    count = next(filter(None, counts), node.attribute("N") if node.op == "ShapeN" else 1)
    # An attribute of the wrong type is refused when its node is translated.
    return len(limits.pieces(count)) if isinstance(count, int) else 1


def _gives_results(node: Node) -> bool:
    return not node.op.startswith(_WITHOUT_RESULTS) and not node.op.endswith("Summary")


def _is_marker(graph: Body, node: Node) -> bool:
    source = graph.node(graph.source(Ref(node.name), ["Identity"]).node)
    return source.op == "Switch" and source.attribute("T") == TYPE_NAMES.index("bool")


def _loose(graph: Body) -> list[Node]:
    """What no result is made from, outside every loop. Constants come second."""
    read: set[str] = set()
    inside: set[str] = set()
    fed: set[str] = set()
    for node in graph.ancestry(graph.nodes):
        before = [ref.node for ref in node.inputs]
        # Checks and summaries read outputs too.
        read.update(before if _gives_results(node) or node.op in _READERS else ())
        read.update(node.after if node.op == "Switch" else ())
        bodies = (x for x in node.attributes.values() if isinstance(x, Body))
        read.update(ref.node for body in bodies for ref in body.results)
        if node.op.startswith("Placeholder") or not fed.isdisjoint(before):
            fed.add(node.name)
        if node.op == "Enter" or not inside.isdisjoint((*before, *node.after)):
            inside.add(node.name)
    loose = [x for x in graph.nodes.values() if _gives_results(x)]
    loose = [x for x in loose if x.name not in read and x.name not in inside]
    # Each side of a branch has a marker, which is a Switch on the predicate itself.
    loose = [x for x in loose if not _is_marker(graph, x)]
    return [x for x in loose if x.name in fed] or loose


def find_outputs(graph: Body) -> list[Ref]:
    """The tensors that nothing uses, except those left over from saving, checks and loops."""
    loose = _loose(graph)
    loops = {x.name: x.inputs[0].node for x in loose if x.op == "Exit"}
    others = [x for x in loose if x.name not in loops]
    earlier = (name for x in others for name in (*(ref.node for ref in x.inputs), *x.after))
    needed = {node.name for node in graph.ancestry(earlier)}
    ends = [x for x in loose if x.name not in needed and loops.get(x.name) not in needed]
    return [Ref(node.name, k) for node in ends for k in range(_output_count(node))]
