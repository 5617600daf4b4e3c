"""Writes a plan as one C function: its stages as tables, and what lies between them as code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.backends.cpu.codegen.code import Code, integer
from graphkiln.backends.cpu.codegen.unit import Argument, Weights
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.driver.frame import Frame
from graphkiln.backends.cpu.kernels import CpuKernel
from graphkiln.ir import sizes
from graphkiln.ir.graph import Check, Graph, symbols_of
from graphkiln.ir.primitives import If, Loop, Result, Seed
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.model import Allocate, Bind, Control, Plan, Release, Stage
from graphkiln.runtime.format.manifest import CheckText, KernelInfo


@dataclass
class Listing:
    """What the manifest lists by position, and all the plans of a library therefore share."""

    kernels: list[KernelInfo] = field(default_factory=list)
    checks: dict[CheckText, int] = field(default_factory=dict)

    def number(self, text: CheckText) -> int:
        return self.checks.setdefault(text, len(self.checks) + 1)

    def require(self, code: Code, check: Check, inputs: tuple[str, ...] = ()) -> None:
        parts, values = [""], []
        for part in check.message:
            if isinstance(part, str | int):
                parts[-1] += str(part)
            else:
                parts.append("")
                values.append(code.size(part))
        holds = f"{code.size(check.low)} {'==' if check.equal else '<='} {code.size(check.high)}"
        number = self.number(CheckText(tuple(parts), inputs))
        code.line(f"GK_REQUIRE({holds}, {number}, {', '.join(values) or 0});")


def _array(values: Iterable[int]) -> str:
    listed = ", ".join(map(str, values))
    return f"(const int32_t[]){{{listed}}}" if listed else "0"


class Driver(Code):
    """`open_sizes` are the symbols in `call->sizes`.

    An output in `allocated` depends on data, so the model finds its memory, not the caller.
    """

    def __init__(
        self,
        name: str,
        context: Context,
        listing: Listing,
        open_sizes: Sequence[Symbol],
        allocated: Sequence[bool],
    ) -> None:
        super().__init__()
        self.name, self.context, self.listing = name, context, listing
        self.open_sizes, self.allocated = open_sizes, allocated
        self.frame = Frame()
        self.tables: list[str] = []
        self.outputs: dict[Tensor, int] = {}

    def outer_symbol(self, symbol: Symbol) -> str:
        return f"frame[{self.frame.word(symbol)}].size"

    def text_of(self, plan: Plan) -> str:
        graph = plan.graph
        for position, symbol in enumerate(self.open_sizes):
            self.line(f"{self.outer_symbol(symbol)} = call->sizes[{position}];")
        for position, tensor in enumerate(graph.inputs):
            self.line(f"{self._word(tensor)}.pointer = call->inputs[{position}];")
        self.outputs = {tensor: position for position, tensor in enumerate(graph.outputs)}
        self._plan(plan)
        extents = (extent for output in graph.outputs for extent in output.shape)
        for position, extent in enumerate(extents):
            self.line(f"call->output_shapes[{position}] = {self.size(extent)};")
        head = [
            f"static gk_status {self.name}(gk_call *call) {{",
            "    gk_word *const frame = call->frame;",
            "    gk_fault *const fault = &call->fault;",
        ]
        return "\n".join(
            [*self.tables, *head, *self.frame.setup(), *self.lines, "    return GK_OK;\n}"]
        )

    def _position(self, tensor: Tensor) -> int:
        is_constant = tensor.value is not None
        return self.frame.word(
            Weights(self.context.weights_offset(tensor)) if is_constant else tensor
        )

    def _word(self, tensor: Tensor) -> str:
        return f"frame[{self._position(tensor)}]"

    def _element(self, tensor: Tensor, c_type: str, position: int = 0) -> str:
        return f"((const {c_type} *){self._word(tensor)}.pointer)[{position}]"

    def _bytes(self, tensor: Tensor) -> int | str:
        count = sizes.product(x for x in tensor.shape if isinstance(x, int)) * tensor.dtype.itemsize
        assert isinstance(count, int)
        text: int | str = min(count, 2**60)
        for extent in tensor.shape:
            if not isinstance(extent, int):
                text = f"gk_times({text}, {self.size(extent)})"
        return text

    def _plan(self, plan: Plan) -> None:
        for tensor in plan.graph.tensors():
            if isinstance(tensor.op, Seed):
                self.line(f"{self._word(tensor)}.pointer = &call->{tensor.op.name};")
        for step in plan.steps:
            match step:
                case Stage():
                    self._stage(step)
                case Allocate():
                    self._allocate(step.owner)
                case Release():
                    self.line(f"gk_release(call, {self._word(step.owner)});")
                case Bind():
                    self._bind(plan.graph, step.symbol)
                case Check():
                    self.listing.require(self, step)
                case Control() if isinstance(step.tensor.op, If):
                    self._branch(plan.graph, step, step.tensor.op)
                case Control() if isinstance(step.tensor.op, Loop):
                    self._loop(plan.graph, step, step.tensor.op)

    def _allocate(self, owner: Tensor) -> None:
        position, word = self.outputs.get(owner), self._word(owner)
        if position is not None and not self.allocated[position]:
            self.line(f"{word}.pointer = call->outputs[{position}];")
            return
        self.line(f"GK_TRY(gk_allocate(call, &{word}, {self._bytes(owner)}));")
        if position is not None:
            self.line(f"call->outputs[{position}] = {word}.pointer;")

    def _bind(self, graph: Graph, symbol: Symbol) -> None:
        binding, value = graph.bindings[symbol], self.outer_symbol(symbol)
        self.line(f"{value} = {self._element(binding.tensor, 'int64_t', binding.position)};")
        nodes = tuple(binding.tensor.nodes[-1:])
        blame = "".join(f" for node '{node}'" for node in nodes)
        allowed = f" was computed{blame}, but it must be from {symbol.low} to {symbol.high}"
        number = self.listing.number(CheckText(("a size of ", allowed), nodes=nodes))
        holds = f"{integer(symbol.low)} <= {value} && {value} <= {integer(symbol.high)}"
        self.line(f"GK_REQUIRE({holds}, {number}, {value});")

    def _stage(self, stage: Stage) -> None:
        computed: dict[int, str] = {}

        def word(value: Size | str) -> int:
            position = self.frame.word(value)
            if not isinstance(value, int | Symbol):
                computed[position] = self.text(value)
            return position

        def argument(given: Argument) -> int:
            if isinstance(given, CheckText):
                return self.listing.number(given)
            return self.frame.word(given) if isinstance(given, Tensor | Weights) else word(given)

        slots = [
            f"{{{self.frame.share(slot.owners)}, {word(self._bytes(slot.owners[0]))}, "
            f"{len(slot.above)}, {_array(slot.above)}}}"
            for slot in stage.slots
        ]
        successors: list[list[int]] = [[] for _ in stage.tasks]
        for position, task in enumerate(stage.tasks):
            for earlier in task.predecessors:
                successors[earlier].append(position)
        tasks = []
        for task, after in zip(stage.tasks, successors, strict=True):
            kernel = task.kernel
            assert isinstance(kernel, CpuKernel)
            counts = f"{len(after)}, {len(task.predecessors)}, {word(kernel.tiles)}"
            links = f"{_array(map(argument, kernel.arguments))}, {_array(after)}"
            tasks.append(f"{{{kernel.function}, {links}, {counts}, {len(self.listing.kernels)}}}")
            self.listing.kernels.append(replace(kernel.info, stream=task.stream))

        name = self.fresh(f"{self.name}_stage")
        for c_type, part, rows in (
            ("gk_task", "tasks", tasks),
            ("gk_slot", "slots", slots or ["{0}"]),
        ):
            body = "".join(f"    {row},\n" for row in rows)
            self.tables.append(f"static const {c_type} {name}_{part}[] = {{\n{body}}};\n")
        self.tables.append(f"static const gk_stage {name} = {{{name}_tasks, {len(tasks)}}};\n")
        for position, text in computed.items():
            self.line(f"frame[{position}].size = {text};")
        needs = dict.fromkeys(task.kernel.scratch_bytes for task in stage.tasks)
        fixed = max((need for need in needs if isinstance(need, int)), default=0)
        scratch = self.declare("int64_t", "scratch", str(fixed))
        for need in needs:
            if not isinstance(need, int):
                self.line(f"{scratch} = gk_max({scratch}, {self.size(need)});")
        self.line(
            f"GK_TRY(gk_place_and_run(call, &{name}, {name}_slots, {len(slots)}, {scratch}));"
        )

    def _pass(self, arguments: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for argument, tensor in zip(arguments, inputs, strict=True):
            self.line(f"{self._word(tensor)} = {self._word(argument)};")

    def _adopt(self, graph: Graph, pairs: Sequence[tuple[Tensor, Sequence[Size]]]) -> None:
        """Set the sizes that tensors' own extents bind, all at once."""
        shapes = dict(pairs)
        values = {
            symbol: self.declare("int64_t", "extent", self.size(shapes[x.tensor][x.position]))
            for symbol, x in graph.bindings.items()
            if x.is_extent and x.tensor in shapes
        }
        for symbol, value in values.items():
            self.line(f"{self.outer_symbol(symbol)} = {value};")

    def _deliver(
        self, graph: Graph, control: Control, blocks: Sequence[tuple[str, Sequence[Size]]]
    ) -> None:
        """Hand each block, of the given shape, to the result at its position, or release it."""
        unclaimed, shapes = dict(enumerate(blocks)), []
        for result in control.results:
            assert isinstance(result.op, Result)
            block, shape = unclaimed.pop(result.op.position)
            self.line(f"{self._word(result)} = {block};")
            shapes.append((result, shape))
        self._adopt(graph, shapes)
        for block, _ in unclaimed.values():
            self.line(f"gk_release(call, {block});")

    def _branch(self, graph: Graph, control: Control, op: If) -> None:
        headers = (f"if ({self._element(op.condition, 'uint8_t')})", "else")
        for header, body in zip(headers, control.bodies, strict=True):
            with self.block(header):
                self._pass(op.arguments, body.graph.inputs)
                self._plan(body)
                self._deliver(
                    graph, control, [(self._word(x), x.shape) for x in body.graph.outputs]
                )

    def _loop(self, graph: Graph, control: Control, op: Loop) -> None:
        body, count = op.body, len(op.carried)
        carried, after = body.inputs[1 : 1 + count], body.outputs[1 : 1 + count]
        collected = body.outputs[1 + count :]
        self._pass(op.arguments, body.inputs[1 + count :])
        for first, tensor in zip(op.carried, carried, strict=True):
            source = f"{self._word(first)}.pointer, {self._bytes(first)}"
            self.line(f"GK_TRY(gk_copy(call, &{self._word(tensor)}, {source}));")
        self._adopt(body, [(a, b.shape) for a, b in zip(carried, op.carried, strict=True)])
        lists = [self.declare("gk_list", "collected", "{0}") for _ in collected]
        for name in lists:
            self.line(f"GK_TRY(gk_allocate(call, &{name}.data, 0));")
        done = self.declare("int64_t", "iteration", "0")
        proceed = self.declare("int", "proceed", self._element(op.condition, "uint8_t"))
        self.line(f"{self._word(body.inputs[0])}.pointer = &{done};")
        with self.block(
            f"for (; {proceed} && {done} < {self._element(op.limit, 'int64_t')}; {done}++)"
        ):
            self._plan(control.bodies[0])
            self.line(f"{proceed} = {self._element(body.outputs[0], 'uint8_t')};")
            for name, value in zip(lists, collected, strict=True):
                source = f"{self._word(value)}.pointer, {self._bytes(value)}"
                self.line(f"GK_TRY(gk_append(call, &{name}, {source}));")
            for tensor in (body.outputs[0], *carried, *collected):
                self.line(f"gk_release(call, {self._word(tensor)});")
            self._pass(after, carried)
            self._adopt(body, [(a, b.shape) for a, b in zip(carried, after, strict=True)])
        blocks: list[tuple[str, Sequence[Size]]] = [(self._word(x), x.shape) for x in carried]
        for name, value in zip(lists, collected, strict=True):
            blocks.append((f"{name}.data", (self.symbol(done), *value.shape)))
        self._deliver(graph, control, blocks)


def depends_on_data(graph: Graph, extent: Size) -> bool:
    return not symbols_of(extent).isdisjoint(graph.bindings)
