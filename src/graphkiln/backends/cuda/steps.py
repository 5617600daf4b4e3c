"""Writes a plan as the steps of a program: stages, and the control flow between them."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from graphkiln.backends.cuda.context import Context, Fault, Memory, Scratch, Weights
from graphkiln.backends.cuda.kernels import GpuKernel
from graphkiln.backends.cuda.toolchain.compiler import TritonSource
from graphkiln.ir import expr, sizes
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.graph import Check, Graph, symbols_of
from graphkiln.ir.primitives import If, Input, Loop, Map, Result, Seed
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.model import Allocate, Bind, Control, Plan, Release, Stage
from graphkiln.runtime.cuda import program as p
from graphkiln.runtime.format.formulas import Formula
from graphkiln.runtime.format.manifest import CheckText, KernelInfo

# The word with a block's address, and the shape of the tensor in it.
_Block = tuple[str, Sequence[Formula]]


@dataclass
class Listing:
    """What a variant lists by position, and all its plans therefore share."""

    sources: dict[TritonSource, int] = field(default_factory=dict)
    kernels: list[KernelInfo] = field(default_factory=list)
    checks: list[CheckText] = field(default_factory=list)
    checks_indices: bool = False
    reads_seed: bool = False

    def check(self, text: CheckText) -> int:
        self.checks.append(text)
        return len(self.checks) - 1


class Steps:
    def __init__(self, context: Context, listing: Listing, open_sizes: Sequence[str]) -> None:
        self.context, self.listing = context, listing
        self._words: dict[Hashable, str] = {
            Symbol(name).identity: p.size_word(k) for k, name in enumerate(open_sizes)
        }
        self._steps: list[p.Step] = []

    def word(self, key: Hashable = None) -> str:
        """A size's, or that of a buffer's address. Without a key, a new one."""
        key = key.identity if isinstance(key, Symbol) else object() if key is None else key
        return self._words.setdefault(key, f"word{len(self._words)}")

    def formula(self, size: Size) -> Formula:
        if isinstance(size, int):
            return size
        if isinstance(size, Symbol):
            return self.word(size)
        if isinstance(size, sizes.Binary):
            return (type(size).__name__.lower(), *map(self.formula, size.operands))
        return ("add", *(("mul", c, *map(self.formula, m)) for m, c in size.terms.items()))

    def entry_checks(self, graph: Graph) -> list[p.Require]:
        """Those that the inputs' sizes alone decide."""
        checks = []
        for check in (x for x in graph.checks if x.symbols.isdisjoint(graph.bindings)):
            involved = {symbol.identity for symbol in check.symbols}
            blamed = tuple(
                x.op.name
                for x in graph.inputs
                if isinstance(x.op, Input)
                if any(symbol.identity in involved for symbol in symbols_of(*x.shape))
            )
            checks.append(self._requirement(check, blamed))
        return checks

    def case(self, plan: Plan, fixed: Mapping[str, int]) -> p.Case:
        graph = plan.graph
        outputs = [
            p.Output(
                self.word(x), self._shape(x), not symbols_of(*x.shape).isdisjoint(graph.bindings)
            )
            for x in graph.outputs
        ]
        given = {x for x, output in zip(graph.outputs, outputs, strict=True) if not output.is_late}
        steps = [
            step
            for step in plan.steps
            if not (isinstance(step, Allocate) and step.owner in given)
            if not (isinstance(step, Check) and step.symbols.isdisjoint(graph.bindings))
        ]
        self._plan(replace(plan, steps=tuple(steps)))
        inputs = [self.word(x) for x in graph.inputs]
        words = {self.word(Symbol(name)): value for name, value in fixed.items()}
        return p.Case(words, inputs, outputs, self._steps)

    @contextmanager
    def _nested(self) -> Iterator[list[p.Step]]:
        outer, self._steps = self._steps, []
        yield self._steps
        self._steps = outer

    def _shape(self, tensor: Tensor) -> list[Formula]:
        return [self.formula(extent) for extent in tensor.shape]

    def _bytes(self, tensor: Tensor) -> Formula:
        return self.formula(self.context.byte_count(tensor))

    def _pointer(self, memory: Memory) -> p.Pointer:
        """Of anything that lies outside the arena."""
        if isinstance(memory, Weights):
            return p.Pointer(p.WEIGHTS, memory.offset)
        if isinstance(memory, Fault):
            self.listing.checks_indices = True
            return p.Pointer(p.FAULTS, self.listing.check(memory.text) * p.FAULT_BYTES)
        assert isinstance(memory, Tensor)
        if memory.value is not None:
            return self._pointer(self.context.buffer(memory).memory)
        if isinstance(memory.op, Seed):
            self.listing.reads_seed = True
            return p.Pointer({"seed": p.SEED, "run_number": p.RUN_NUMBER}[memory.op.name])
        return p.Pointer(self.word(memory))

    def _address(self, tensor: Tensor, offset: int = 0) -> Formula:
        pointer = self._pointer(tensor)
        return ("add", pointer.word, pointer.offset + offset)

    def _read(self, tensor: Tensor, word: str, position: int = 0) -> Formula:
        if (known := tensor.value) is not None:
            self._steps.append(p.Assign([word], [int(known.flat[position])]))
        else:
            size = tensor.dtype.itemsize
            self._steps.append(p.Read(word, self._address(tensor, position * size), size))
        return word

    def _requirement(self, check: Check, blamed: tuple[str, ...] = ()) -> p.Require:
        parts, values = [""], []
        for part in check.message:
            if isinstance(part, str | int):
                parts[-1] += str(part)
            else:
                parts.append("")
                values.append(self.formula(part))
        low, high = self.formula(check.low), self.formula(check.high)
        slack = (
            ("min", ("sub", high, low), ("sub", low, high)) if check.equal else ("sub", high, low)
        )
        return p.Require(slack, self.listing.check(CheckText(tuple(parts), blamed)), values)

    def _plan(self, plan: Plan) -> None:
        for step in plan.steps:
            match step:
                case Stage():
                    self._steps.append(self._stage(step))
                case Allocate():
                    self._steps.append(p.Allocate(self.word(step.owner), self._bytes(step.owner)))
                case Release():
                    self._steps.append(p.Release(self.word(step.owner)))
                case Bind():
                    self._bind(plan.graph, step.symbol)
                case Check():
                    self._steps.append(self._requirement(step))
                case Control() if isinstance(step.tensor.op, If):
                    self._branch(plan.graph, step, step.tensor.op)
                case Control() if isinstance(step.tensor.op, Loop):
                    self._loop(plan.graph, step, step.tensor.op)

    def _bind(self, graph: Graph, symbol: Symbol) -> None:
        binding = graph.bindings[symbol]
        value = self._read(binding.tensor, self.word(symbol), binding.position)
        nodes = tuple(binding.tensor.nodes[-1:])
        blame = "".join(f" for node '{node}'" for node in nodes)
        allowed = f" was computed{blame}, but it must be from {symbol.low} to {symbol.high}"
        check = self.listing.check(CheckText(("a size of ", allowed), nodes=nodes))
        slack = ("min", ("sub", value, symbol.low), ("sub", symbol.high, value))
        self._steps.append(p.Require(slack, check, [value]))

    def _stage(self, stage: Stage) -> p.Stage:
        slot_of: dict[Hashable, int | None] = {
            owner: k for k, slot in enumerate(stage.slots) for owner in slot.owners
        }
        slots = [p.Slot(self._bytes(slot.owners[0]), slot.above) for slot in stage.slots]
        used = symbols_of(*(extent for slot in stage.slots for extent in slot.owners[0].shape))
        # The kernels of a stream run one after another, and so share their scratch memory.
        scratch: dict[int, int] = {}
        for stream, needs in scratch_needs(stage).items():
            below = [len(slots) - 1] if scratch else range(len(slots))
            scratch[stream] = len(slots)
            slots.append(p.Slot(self.formula(needs), list(below)))
            used |= symbols_of(needs)

        launches: list[p.Launch] = []
        ends: list[list[int]] = []
        for task in stage.tasks:
            kernel = task.kernel
            assert isinstance(kernel, GpuKernel)
            after = sorted({end for earlier in task.predecessors for end in ends[earlier]})
            inside = ChainMap[Hashable, int | None]({Scratch(): scratch.get(task.stream)}, slot_of)
            for call in kernel.calls:
                pointers = [
                    p.Pointer(p.ARENA, slot=inside[x]) if x in inside else self._pointer(x)
                    for x in call.pointers
                ]
                function = self.listing.sources.setdefault(call.source, len(self.listing.sources))
                programs, given = self.formula(call.programs), list(map(self.formula, call.sizes))
                position = len(self.listing.kernels)
                launches.append(p.Launch(function, programs, pointers, given, after, position))
                used |= symbols_of(call.programs, *call.sizes)
                after = [len(launches) - 1]
            ends.append(after)
            self.listing.kernels.append(replace(kernel.info, stream=task.stream))
        words = {self.word(symbol) for symbol in sorted(used, key=sizes.key_of)}
        return p.Stage(sorted(words), slots, launches)

    def _pass(self, arguments: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        words = [self.word(x) for x in inputs]
        self._steps.append(p.Assign(words, [self._address(x) for x in arguments]))

    def _adopt(self, graph: Graph, shapes: dict[Tensor, Sequence[Formula]]) -> None:
        """Set the sizes that tensors' own extents bind."""
        values = {
            self.word(symbol): shapes[x.tensor][x.position]
            for symbol, x in graph.bindings.items()
            if x.is_extent and x.tensor in shapes
        }
        self._steps.append(p.Assign(list(values), list(values.values())))

    def _deliver(self, graph: Graph, control: Control, blocks: Sequence[_Block]) -> None:
        """Hand each block to the result at its position, or release it."""
        unclaimed, shapes = dict(enumerate(blocks)), {}
        for result in control.results:
            assert isinstance(result.op, Result)
            word, shapes[result] = unclaimed.pop(result.op.position)
            self._steps.append(p.Assign([self.word(result)], [word]))
        self._adopt(graph, shapes)
        self._steps += [p.Release(word) for word, _ in unclaimed.values()]

    def _branch(self, graph: Graph, control: Control, op: If) -> None:
        condition, branches = self._read(op.condition, self.word()), []
        for body in control.bodies:
            with self._nested() as steps:
                self._pass(op.arguments, body.graph.inputs)
                self._plan(body)
                blocks = [(self.word(x), self._shape(x)) for x in body.graph.outputs]
                self._deliver(graph, control, blocks)
            branches.append(steps)
        self._steps.append(p.Branch(condition, *branches))

    def _loop(self, graph: Graph, control: Control, op: Loop) -> None:
        body, count = op.body, len(op.carried)
        carried, after = body.inputs[1 : 1 + count], body.outputs[1 : 1 + count]
        collected, counter = body.outputs[1 + count :], self.word(body.inputs[0])
        self._pass(op.arguments, body.inputs[1 + count :])
        for first, word in zip(op.carried, map(self.word, carried), strict=True):
            self._steps.append(p.Allocate(word, self._bytes(first)))
            self._steps.append(p.Copy(word, self._address(first), self._bytes(first)))
        self._adopt(body, dict(zip(carried, map(self._shape, op.carried), strict=True)))
        # For each collected value, its block and how many iterations that has room for.
        lists = [(self.word(), self.word()) for _ in collected]
        done, proceed = self.word(), self.word()
        self._steps += [p.Allocate(counter, 8), *(p.Allocate(word, 0) for word, _ in lists)]
        self._steps.append(p.Assign([done, *(x for _, x in lists)], [0] * (1 + len(lists))))
        left = ("sub", self._read(op.limit, self.word()), done)
        self._read(op.condition, proceed)
        with self._nested() as steps:
            steps.append(p.Write(counter, done))
            self._plan(control.bodies[0])
            if not _always_holds(body.outputs[0]):
                self._read(body.outputs[0], proceed)
            for (word, room), value in zip(lists, collected, strict=True):
                self._append(word, room, done, value)
            steps += [p.Release(self.word(x)) for x in (body.outputs[0], *carried, *collected)]
            self._pass(after, carried)
            self._adopt(body, dict(zip(carried, map(self._shape, after), strict=True)))
            steps.append(p.Assign([done], [("add", done, 1)]))
        self._steps += [p.Repeat(("min", proceed, left), steps), p.Release(counter)]
        blocks: list[_Block] = [(self.word(x), self._shape(x)) for x in carried]
        for (word, _), value in zip(lists, collected, strict=True):
            blocks.append((word, [done, *self._shape(value)]))
        self._deliver(graph, control, blocks)

    def _append(self, word: str, room: str, done: Formula, value: Tensor) -> None:
        each, old = self._bytes(value), self.word()
        filled = ("mul", done, each)
        grow: list[p.Step] = [
            p.Assign([old, room], [word, ("add", done, done, 16)]),
            p.Allocate(word, ("mul", room, each)),
            p.Copy(word, old, filled),
            p.Release(old),
        ]
        self._steps.append(p.Branch(("sub", room, done), [], grow))
        self._steps.append(p.Copy(("add", word, filled), self._address(value), each))


def _always_holds(condition: Tensor) -> bool:
    """A loop that only counts need not wait for the device in each iteration."""
    return condition.op == Map(expr.const(True, BOOL))


def scratch_needs(stage: Stage) -> dict[int, Size]:
    """The bytes for each stream that needs any."""
    needs: dict[int, Size] = {}
    for task in stage.tasks:
        if task.kernel.scratch_bytes != 0:
            needs[task.stream] = sizes.maximum(needs.get(task.stream, 0), task.kernel.scratch_bytes)
    return needs
