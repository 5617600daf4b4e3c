"""One small graph in the making: its random choices, its open sizes and its inputs."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from benchmarks.builder import Builder
from graphkiln.ir.dtypes import short_name

T = TypeVar("T")

# Few, so that the operator between two convolutions is still much of the work.
_OUTER_CHANNELS = 32
_LONGEST_LIST_SHOWN = 8


class Axis(int):
    """A size that an open case leaves open, under a name. Arithmetic on it gives a plain int."""

    name: str

    def __new__(cls, name: str, size: int) -> Self:
        axis = super().__new__(cls, size)
        axis.name = name
        return axis


class Draw(Builder):
    """Case number `copy` of a kind. It depends on no other case, so any may be drawn alone."""

    def __init__(self, seed: int, kind: str, copy: int, is_open: bool | None = None) -> None:
        self._key, self._copy, self._picks = (seed, zlib.crc32(kind.encode())), copy, 0
        super().__init__(np.random.default_rng([*self._key, 0, copy]))
        drawn = self.pick(False, True)
        self.is_open = drawn if is_open is None else is_open
        self.opset = 21
        self.feeds: dict[str, np.ndarray] = {}
        self._shapes: dict[str, Sequence[int]] = {}
        self._scaffolding: set[int] = set()
        self._is_enclosed = False

    def pick(self, *options: T) -> T:
        """Latin hypercube sampling: a kind's copies take every option before any takes it twice."""
        self._picks += 1
        cycle, position = divmod(self._copy, len(options))
        order = np.random.default_rng([*self._key, self._picks, cycle]).permutation(len(options))
        return options[order[position]]

    def given(self, values: np.ndarray, *shape: int) -> str:
        """An input with these values. `shape` says which of its sizes are an `Axis`."""
        name = f"x{len(self.feeds)}"
        self.feeds[name] = values.reshape(shape)
        self._shapes[name] = shape
        return name

    def input(self, *shape: int, dtype: DTypeLike = np.float32) -> str:
        """Normal floats, integers from 0 to 99, or booleans."""
        if np.dtype(dtype).kind == "f":
            return self.given(self.random.standard_normal(shape, np.float32).astype(dtype), *shape)
        return self.uniform(0, 2 if np.dtype(dtype) == bool else 100, *shape, dtype=dtype)

    def uniform(self, low: float, high: float, *shape: int, dtype: DTypeLike = np.float32) -> str:
        draw = self.random.uniform if np.dtype(dtype).kind == "f" else self.random.integers
        return self.given(draw(low, high, shape).astype(dtype), *shape)

    def image(self, batch: int, channels: int, height: int, width: int) -> str:
        """An input or, in half of the cases, a convolution's result. End with `after_image`."""
        self._is_enclosed = self.pick(False, True)
        if not self._is_enclosed:
            return self.input(batch, channels, height, width)
        with self._as_scaffolding():
            x = self.input(batch, _OUTER_CHANNELS, height, width)
            return self.node("Relu", self.conv(x, _OUTER_CHANNELS, channels, kernel=1))

    def after_image(self, y: str, channels: int) -> str:
        """Follows `y` with a convolution, if one came before."""
        with self._as_scaffolding():
            return self.conv(y, channels, _OUTER_CHANNELS, kernel=1) if self._is_enclosed else y

    def shape(self, *sizes: int | tuple[int, ...]) -> str:
        """A list of sizes, where a tuple is a product. Open ones are read as exporters do it."""
        factors = [size if isinstance(size, tuple) else (size,) for size in sizes]
        if not any(self._is_open(x) for product in factors for x in product):
            return self.constant([int(np.prod(product)) for product in factors])
        with self._as_scaffolding():
            return self.node("Concat", *map(self._product, factors), axis=0)

    def reshape(self, x: str, *sizes: int | tuple[int, ...]) -> str:
        return self.node("Reshape", x, self.shape(*sizes))

    def model(self, outputs: Sequence[str]) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(self.feeds[name].dtype),
                [x.name if self._is_open(x) else int(x) for x in shape],
            )
            for name, shape in self._shapes.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "case", inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def describe(self) -> str:
        """The operators and the inputs. An open size ends in a question mark."""
        nodes = [x for k, x in enumerate(self.nodes) if k not in self._scaffolding]
        what = ", ".join(dict.fromkeys(x.op_type for x in nodes))
        if len(nodes) == 1:
            what += f"({', '.join(self._arguments(nodes[0]))})".removesuffix("()")
        inputs = (
            f"{short_name(self.feeds[name].dtype)}"
            f"[{','.join(f'{x:d}?' if self._is_open(x) else f'{x:d}' for x in shape)}]"
            for name, shape in self._shapes.items()
        )
        place = " between convolutions" if self._is_enclosed else ""
        return f"{what}{place} on {' '.join(dict.fromkeys(inputs))}"

    def _is_open(self, size: int) -> bool:
        return self.is_open and isinstance(size, Axis)

    def _product(self, factors: Sequence[int]) -> str:
        first, *others = factors
        size = self._size_of(first) if self._is_open(first) else self.constant([int(first)])
        return self.node("Mul", size, self._product(others)) if others else size

    def _size_of(self, axis: int) -> str:
        places = ((x, k, n) for x, shape in self._shapes.items() for k, n in enumerate(shape))
        name, position = next((x, k) for x, k, size in places if size is axis)
        return self.node("Shape", name, start=position, end=position + 1)

    @contextmanager
    def _as_scaffolding(self) -> Iterator[None]:
        first = len(self.nodes)
        yield
        self._scaffolding.update(range(first, len(self.nodes)))

    def _arguments(self, node: onnx.NodeProto) -> Iterator[str]:
        for constant in self.constants:
            if constant.name in node.input:
                array = numpy_helper.to_array(constant)
                is_short = array.size <= _LONGEST_LIST_SHOWN and array.ndim < 2
                yield _text(array.tolist()) if is_short else "x".join(map(str, array.shape))
        for attribute in node.attribute:
            if not attribute.HasField("g"):
                yield f"{attribute.name}={_text(helper.get_attribute_value(attribute))}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, bytes):
        return value.decode()
    return f"{value:.3g}" if isinstance(value, float) else str(value)
