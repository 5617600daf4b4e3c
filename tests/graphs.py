"""Seeded random ONNX graphs: maps, reductions, views, joins and products, freely mixed."""

import math
import random as randomness

import numpy as np

from tests.onnx_models import make_model, node, random, reference

SIZES = [1, 2, 3, 5, 8, 16, 19, 40]
# The open axis has this size while a graph is drawn. No other axis does.
OPEN = 7
MOST_ELEMENTS = 60_000


class RandomGraph:
    """Values stay near 1 and every function is smooth or monotone, so errors do not grow."""

    def __init__(self, seed, steps=14):
        self.draw = draw = randomness.Random(seed)
        self.is_open = seed % 3 == 0
        self.nodes, self.constants, self.inputs, self.shapes = [], {}, {}, {}
        shape = [draw.choice(SIZES) for _ in range(draw.randrange(1, 4))]
        if math.prod(shape) * OPEN >= MOST_ELEMENTS:
            shape.pop()
        self.input([OPEN, *shape] if self.is_open else shape)
        steps_of_kind = [self.unary, self.binary, self.binary, self.reduce, self.normalize]
        steps_of_kind += [self.transpose, self.reshape, self.slice, self.pad, self.concat]
        steps_of_kind += [self.gather, self.matmul, self.conv, self.select, self.cumulate]
        while len(self.nodes) < steps:
            names = list(self.shapes)
            name = draw.choice(names[-2:] if draw.random() < 0.7 else names)
            if math.prod(self.shapes[name]) < MOST_ELEMENTS:
                draw.choice(steps_of_kind)(name, list(self.shapes[name]))
        read = {name for each in self.nodes for name in each.input}
        made = [each.output[0] for each in self.nodes if each.output[0] in self.shapes]
        outputs = [name for name in made if name not in read or draw.random() < 0.1]
        declared = {
            name: (np.float32, ["n" if n == OPEN else n for n in shape])
            for name, shape in self.inputs.items()
        }
        self.model = make_model(self.nodes, declared, outputs, self.constants)

    def feeds(self):
        for size in (OPEN, 1, 34) if self.is_open else (OPEN,):
            yield {
                name: random(*(size if n == OPEN else n for n in shape), seed=k)
                for k, (name, shape) in enumerate(self.inputs.items())
            }

    def expected(self, feeds):
        return reference(self.model, feeds)

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.shapes[name] = shape
        return name

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.int64) if isinstance(value, list) else value
        return name

    def add(self, operator, inputs, shape, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(node(operator, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = shape
        return name

    def fixed_axis(self, shape):
        return self.draw.choice([k for k, n in enumerate(shape) if n != OPEN] or [None])

    def partner(self, shape):
        """A tensor that broadcasts to a shape."""
        fitting = [x for x, s in self.shapes.items() if s == shape[len(shape) - len(s) :]]
        if fitting and self.draw.random() < 0.6:
            return self.draw.choice(fitting)
        part = [self.draw.choice([n, n, 1]) for n in shape[self.draw.randrange(len(shape) + 1) :]]
        if OPEN in part or self.draw.random() < 0.4:
            return self.input(part)
        return self.constant(random(*part, seed=len(self.nodes)))

    def unary(self, name, shape):
        operators = ["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "Softplus", "Gelu", "Sin"]
        operators += ["HardSwish", "Softsign", "Mish"]
        self.add(self.draw.choice(operators), [name], shape)

    def binary(self, name, shape):
        operands = [name, self.partner(shape)]
        self.draw.shuffle(operands)
        self.add(self.draw.choice(["Add", "Add", "Sub", "Mul", "Max", "Min"]), operands, shape)

    def select(self, name, shape):
        condition = self.add("Less", [self.input(shape), self.constant(np.float32(0.2))], None)
        self.add("Where", [condition, name, self.partner(shape)], shape)

    def reduce(self, name, shape):
        if shape:
            axes = self.draw.sample(range(len(shape)), self.draw.randrange(len(shape)) or 1)
            keep = self.draw.randrange(2)
            result = [1 if k in axes else n for k, n in enumerate(shape) if keep or k not in axes]
            operator = self.draw.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"])
            self.add(operator, [name, self.constant(axes)], result, keepdims=keep)

    def normalize(self, name, shape):
        if shape:
            operator = self.draw.choice(["Softmax", "LogSoftmax"])
            self.add(operator, [name], shape, axis=self.draw.randrange(len(shape)))

    def cumulate(self, name, shape):
        if shape:
            axis = self.draw.randrange(len(shape))
            sums = self.add("CumSum", [name, self.constant(np.int64(axis))], None)
            self.add("Div", [sums, self.constant(np.float32(shape[axis]))], shape)

    def transpose(self, name, shape):
        if order := self.draw.sample(range(len(shape)), len(shape)):
            self.add("Transpose", [name], [shape[k] for k in order], perm=order)

    def reshape(self, name, shape):
        count = math.prod(n for n in shape if n != OPEN)
        parts = [OPEN] * shape.count(OPEN)
        for _ in range(self.draw.randrange(3)):
            parts.append(self.draw.choice([n for n in SIZES if count % n == 0]))
            count //= parts[-1]
        parts.append(count)
        self.draw.shuffle(parts)
        if parts.count(OPEN) == shape.count(OPEN) <= 1:
            self.add(
                "Reshape", [name, self.constant([-1 if n == OPEN else n for n in parts])], parts
            )

    def with_axis(self, operator, inputs, shape, where, size, **attributes):
        if size % OPEN:
            self.add(operator, inputs, [*shape[:where], size, *shape[where + 1 :]], **attributes)

    def slice(self, name, shape):
        if (axis := self.fixed_axis(shape)) is not None:
            start, step = self.draw.randrange(shape[axis]), self.draw.choice([1, 1, 2, -1])
            stop = 999_999 if step > 0 else -999_999
            arguments = [self.constant([x]) for x in (start, stop, axis, step)]
            size = len(range(shape[axis])[start:stop:step])
            self.with_axis("Slice", [name, *arguments], shape, axis, size)

    def pad(self, name, shape):
        if (axis := self.fixed_axis(shape)) is not None:
            pads = [self.draw.randrange(4), self.draw.randrange(4)]
            arguments = [self.constant(x) for x in (pads, np.float32(0.5), [axis])]
            mode = self.draw.choice(["constant", "edge"])
            self.with_axis(
                "Pad", [name, *arguments], shape, axis, shape[axis] + sum(pads), mode=mode
            )

    def concat(self, name, shape):
        if (axis := self.fixed_axis(shape)) is not None:
            rest = shape[:axis] + shape[axis + 1 :]
            fitting = [
                x
                for x, s in self.shapes.items()
                if len(s) == len(shape) and s[:axis] + s[axis + 1 :] == rest and s[axis] != OPEN
            ]
            pieces = [name, *self.draw.choices(fitting, k=self.draw.randrange(1, 3))]
            size = sum(self.shapes[piece][axis] for piece in pieces)
            self.with_axis("Concat", pieces, shape, axis, size, axis=axis)

    def gather(self, name, shape):
        if (axis := self.fixed_axis(shape)) is not None:
            size = self.draw.choice(SIZES)
            indices = [self.draw.randrange(-shape[axis], shape[axis]) for _ in range(size)]
            self.with_axis("Gather", [name, self.constant(indices)], shape, axis, size, axis=axis)

    def weights(self, *shape, depth):
        return self.constant(random(*shape, seed=len(self.nodes)) / np.float32(math.sqrt(depth)))

    def matmul(self, name, shape):
        if shape and shape[-1] != OPEN and shape[-1] < 500:
            size = self.draw.choice(SIZES)
            weights = self.weights(shape[-1], size, depth=shape[-1])
            self.add("MatMul", [name, weights], [*shape[:-1], size])

    def conv(self, name, shape):
        if len(shape) in (3, 4) and shape[1] != OPEN and shape[1] < 500:
            group, taps = self.draw.choice([1, shape[1]]), self.draw.choice([1, 3])
            size, rank = self.draw.choice(SIZES) if group == 1 else group, len(shape) - 2
            depth = shape[1] // group
            weights = self.weights(size, depth, *[taps] * rank, depth=depth * taps**rank)
            pads = [taps // 2] * 2 * rank
            self.add("Conv", [name, weights], [shape[0], size, *shape[2:]], pads=pads, group=group)
