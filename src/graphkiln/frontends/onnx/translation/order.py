"""Which nodes some outputs need, and in what order. Files do not always list them in one."""

from collections.abc import Container, Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from graphkiln.errors import FormatError


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8, as some old exporters' names are."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def name_of(node: NodeProto) -> str:
    """A node without a name goes by its operator and its first output."""
    return text(node.name) or f"{node.op_type}:{text(next(filter(None, node.output), ''))}"


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    return {
        **{tensor.name: tensor for tensor in graph.initializer},
        **{tensor.values.name: tensor for tensor in graph.sparse_initializer},
    }


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [x.g for x in node.attribute if x.type == AttributeProto.GRAPH]


def reads(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer names that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {*(x.name for x in graph.input), *initializers(graph)}
        _, sources = needed(graph.node, [x.name for x in graph.output], own)
        yield from (name for name in sources if name not in own)


def needed(
    nodes: Iterable[NodeProto], outputs: Iterable[str], given: Container[str]
) -> tuple[list[NodeProto], list[str]]:
    """The nodes between `given` and `outputs`, producers first, and the names they start from."""
    listed = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(listed):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise FormatError(f"the model is damaged: two nodes produce the tensor '{name}'")
    order: list[NodeProto] = []
    sources: dict[str, None] = {}
    finished: dict[int, bool] = {}
    stack: list[tuple[int | None, Iterator[str]]] = [(None, iter(outputs))]
    while stack:
        reader, names = stack[-1]
        wanted = next(names, None)
        if wanted is None:
            stack.pop()
            if reader is not None:
                finished[reader] = True
                order.append(listed[reader])
        elif wanted in given or wanted not in producers:
            sources[wanted] = None
        elif (position := producers[wanted]) not in finished:
            finished[position] = False
            stack.append((position, reads(listed[position])))
        elif not finished[position]:
            raise FormatError(f"the model is damaged: the tensor '{wanted}' depends on itself")
    return order, list(sources)
