"""Questions about the nodes of a graph: their names, their arguments and which are needed."""

import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch


def module_paths(node: Any, root: str = "") -> list[str]:
    """The submodules that were running when a node was traced, outermost first."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    # The second spelling is that of `torch.compile`.
    own = (x.removeprefix(root).removeprefix("L['self']").lstrip(".") for x in paths)
    return [path for path in own if path and path != "_empty_nn_module_stack_from_metadata_hook"]


def name_of(node: Any, root: str = "") -> str:
    inside = module_paths(node, root)[-1:] if node.op == "call_function" else []
    return "/".join((*inside, node.name))


def operator_of(node: Any) -> str:
    name = node.target if hasattr(node.target, "_schema") else getattr(node.target, "__name__", "")
    return str(name or node.target).removesuffix(".default")


def arguments_of(node: Any) -> dict[Any, Any]:
    """In the order of the operator's schema, with its defaults."""
    if not hasattr(node.target, "_schema"):
        return {**dict(enumerate(node.args)), **node.kwargs}
    found = {}
    for position, parameter in enumerate(node.target._schema.arguments):
        default = node.kwargs.get(parameter.name, parameter.default_value)
        found[parameter.name] = node.args[position] if position < len(node.args) else default
    return found


def viewed(node: Any) -> Any:
    """The node of which this one is a view, if it is one."""
    maker = node.args[0] if node.target is operator.getitem else node
    return maker.args[0] if getattr(maker.target, "is_view", False) else None


def needed(graph: Any, ends: Iterable[Any], given: Collection[Any] = ()) -> list[Any]:
    """The nodes that `ends` need, in order, as far back as those that are given."""
    wanted = {x for x in ends if isinstance(x, torch.fx.Node)}
    for node in reversed(graph.nodes):
        if node in wanted and node not in given:
            wanted.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in wanted]


def assertions(graph: Any) -> list[Any]:
    """With the branches and loops that hold one."""
    aten = torch.ops.aten
    kinds = (aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default)

    def asserts(node: Any) -> bool:
        bodies = (attribute(x) for x in node.all_input_nodes if x.op == "get_attr")
        inner = (assertions(x.graph) for x in bodies if isinstance(x, torch.fx.GraphModule))
        return node.target in kinds or (node.op == "call_function" and any(inner))

    return list(filter(asserts, graph.nodes))


def attribute(node: Any) -> Any:
    """What a `get_attr` node reads: a tensor, or the body of a branch or a loop."""
    return torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)


def results(graph: Any) -> list[Any]:
    (returned,) = graph.output_node().args
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def nested(nodes: Iterable[Any]) -> Iterator[Any]:
    """These nodes, and those of the bodies that they call."""
    for node in nodes:
        yield node
        if node.op == "get_attr" and isinstance(body := attribute(node), torch.fx.GraphModule):
            yield from nested(needed(body.graph, results(body.graph)))
