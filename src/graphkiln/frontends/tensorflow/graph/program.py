"""What every kind of source is read into: a graph, its functions, and the names of its ends."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.errors import FormatError
from graphkiln.frontends.tensorflow.graph.attributes import FunctionName, PartialShape
from graphkiln.frontends.tensorflow.graph.nodes import CONTROL_SLOT, Body, Node, Ref
from graphkiln.frontends.tensorflow.graph.v1_control_flow import structured
from graphkiln.frontends.tensorflow.operators import OUTPUT_NAMES
from graphkiln.frontends.tensorflow.reading.messages import Message, entries
from graphkiln.ir import limits

_BODY_ATTRIBUTES = ("f", "cond", "body", "then_branch", "else_branch", "branches")
ASSERTIONS = ("Assert", "CheckNumerics", "CheckNumericsV2")


class Library:
    """A graph's functions, each read when it is first called."""

    def __init__(self, library: Message) -> None:
        self._messages = {x.signature.name: x for x in library.function}
        self._bodies: dict[str, Body] = {}
        # By the bodies' identities, which last as long as the program.
        self._asserting: dict[int, bool] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._messages

    def body(self, function: FunctionName | Body) -> Body:
        if isinstance(function, Body):
            return function
        if function.name not in self._messages:
            raise FormatError(f"the model is damaged: it lacks the function '{function.name}'")
        if function.name not in self._bodies:
            self._bodies[function.name] = _function(self._messages[function.name])
        return self._bodies[function.name]

    def called_by(self, node: Node) -> Iterator[Body]:
        if node.op in self:
            yield self.body(FunctionName(node.op))
        for value in map(node.attribute, _BODY_ATTRIBUTES):
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, FunctionName | Body):
                    yield self.body(item)

    def assertions(self, body: Body, results: Iterable[Ref], given: Container[Ref]) -> list[Ref]:
        """What to compute, so that the assertions that TensorFlow would run on the way are made."""
        results = [ref for ref in results if ref not in given]
        nodes = body.ancestry((*(ref.node for ref in results), *body.effects), given)
        names = dict.fromkeys(node.name for node in nodes if self._asserts(node))
        # Of a 1.x branch or loop, only the parts run that lead to the outputs that are awaited.
        awaited = (ref for node in nodes for ref in node.inputs if ref not in given)
        return [
            *(Ref(name, CONTROL_SLOT) for name in names),
            *(x for x in awaited if x.node in names and x.node.endswith(("/(branch)", "/(loop)"))),
        ]

    def _asserts(self, node: Node) -> bool:
        return node.op in ASSERTIONS or any(map(self._has_assertions, self.called_by(node)))

    def _has_assertions(self, body: Body) -> bool:
        if id(body) not in self._asserting:
            # A function may call itself.
            self._asserting[id(body)] = False
            self._asserting[id(body)] = bool(self.assertions(body, body.results, body.parameters))
        return self._asserting[id(body)]


@dataclass(frozen=True)
class Program:
    """Without a signature, as in a frozen graph, `inputs` and `outputs` are None.

    `types` has the type's code and the shape of the inputs that a signature declares.
    """

    nodes: Mapping[str, Node]
    library: Library
    inputs: Mapping[str, Ref] | None = None
    outputs: Mapping[str, Ref] | None = None
    types: Mapping[str, tuple[int, PartialShape]] = field(default_factory=dict)
    effects: tuple[str, ...] = ()

    @staticmethod
    def of(graph: Message) -> "Program":
        _require_bounded(graph)
        return Program(_nodes(graph.node, None), Library(graph.library))


def _require_bounded(graph: Message) -> None:
    bodies = {None: graph.node, **{x.signature.name: x.node_def for x in graph.library.function}}

    def called(caller: str | None) -> Iterator[str]:
        for node in bodies[caller]:
            values = (x.value for x in node.attr if x.key in _BODY_ATTRIBUTES)
            names = (node.op, *(f.name for x in values for f in (x.func, *x.list.func)))
            yield from (name for name in names if name in bodies)

    limits.require_bounded(None, lambda name: (len(bodies[name]), called(name)))


def _ref(text: str, operators: Mapping[str, str] | None) -> Ref:
    """Inside a function, whose nodes' `operators` are given, a tensor is "node:output:index"."""
    if operators is None:
        return Ref.parse(text)
    name, *rest = text.split(":")
    if len(rest) != 2:
        # An argument, whose name a node may have too.
        return Ref(f"({name})")
    names: Sequence[str] = OUTPUT_NAMES.get(operators.get(name, ""), ())
    if not rest[1].isdecimal():
        raise FormatError(f"the model is damaged: '{text}' is not the name of a tensor")
    return Ref(name, (names.index(rest[0]) if rest[0] in names else 0) + int(rest[1]))


def _nodes(messages: Iterable[Message], operators: Mapping[str, str] | None) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for message in messages:
        if message.name in nodes:
            raise FormatError(f"the model is damaged: two nodes have the name '{message.name}'")
        nodes[message.name] = Node(
            message.name,
            message.op,
            tuple(_ref(x, operators) for x in message.input if not x.startswith("^")),
            tuple(x[1:] for x in message.input if x.startswith("^")),
            entries(message.attr),
        )
    return nodes


def _function(function: Message) -> Body:
    operators = {node.name: node.op for node in function.node_def}
    parameters = tuple(_ref(x.name, operators) for x in function.signature.input_arg)
    nodes = _nodes(function.node_def, operators) | {x.node: Node(x.node, "") for x in parameters}
    returned = entries(function.ret)
    results = [_ref(returned.get(x.name, ""), operators) for x in function.signature.output_arg]
    # A function runs as a whole, whichever of its results are read.
    effects = (*entries(function.control_ret).values(), *(ref.node for ref in results))
    return Body(structured(nodes), parameters, tuple(results), effects)
