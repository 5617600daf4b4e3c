"""A GPU's roofline: the rates of graphkiln's own kernels on work that is as easy as work gets."""

from collections.abc import Set

import numpy as np
from onnx import helper, numpy_helper

from graphkiln import options
from graphkiln.compiler import compile_model
from graphkiln.profiling.rooflines.roofline import Bandwidth, Roofline
from graphkiln.runtime.cuda.engine import GpuEngine
from graphkiln.runtime.feeds import Array
from graphkiln.runtime.timing import trace

_SIDE = 4096
# With its result, this is several times any GPU's L2.
_STREAMED_BYTES = 256 << 20
_TRIES = 5
_ON_TENSOR_CORES = ("float16", "bfloat16", "int8")


def measure_gpu_roofline(engine: GpuEngine, dtypes: Set[str]) -> Roofline:
    """On the engine's device, with a peak for those of `dtypes` that have their own."""
    # A GPU draws less power on zeros, and then runs faster than it does on real data.
    numbers = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)

    def peak(dtype: str) -> float:
        if dtype == "int8":
            left = (256 * numbers).astype(np.uint8)
            return 2 * _SIDE**3 / _seconds("MatMulInteger", left, left.view(np.int8))
        return 2 * _SIDE**3 / _seconds("MatMul", x := numbers.astype(dtype), x)

    with engine.heap.context:
        peaks = {x: peak(x) for x in ("float32", *(y for y in _ON_TENSOR_CORES if y in dtypes))}
        moved, streamed = 2 * _STREAMED_BYTES, np.resize(numbers, _STREAMED_BYTES // 4)
        return Roofline(peaks, (Bandwidth("memory", moved, moved / _seconds("Neg", streamed)),))


def _seconds(operator: str, x: Array, weights: Array | None = None) -> float:
    """The least that one operator takes on the current device."""
    constants = [] if weights is None else [numpy_helper.from_array(weights, "w")]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *(w.name for w in constants)], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        constants,
    )
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    settings = options.resolve("compile", options.parse(None, {"target": "cuda"}))
    with compile_model(source, options=settings) as model:
        return min(trace(model, {"x": x})[-1].end for _ in range(_TRIES))
