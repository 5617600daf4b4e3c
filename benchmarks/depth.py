"""How compile time and memory grow with a graph's depth: `python -m benchmarks.depth`."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import numpy as np
import onnx
import typer
from onnx import helper, numpy_helper

import graphkiln
from benchmarks.worker import peak_resident_bytes

_WIDTH = 64


def residual_stack(blocks: int) -> onnx.ModelProto:
    """Each block is a norm, two matmuls around a GELU, and a skip connection."""
    generator, nodes, weights = np.random.default_rng(0), [], []
    for k in range(blocks):
        shapes = {"scale": [_WIDTH], "up": [_WIDTH, 2 * _WIDTH], "down": [2 * _WIDTH, _WIDTH]}
        for name, shape in shapes.items():
            array = generator.standard_normal(shape, np.float32) / 8
            weights.append(numpy_helper.from_array(array, f"{name}{k}"))
        nodes += [
            helper.make_node("LayerNormalization", [f"x{k}", f"scale{k}"], [f"normed{k}"]),
            helper.make_node("MatMul", [f"normed{k}", f"up{k}"], [f"wide{k}"]),
            helper.make_node("Gelu", [f"wide{k}"], [f"active{k}"]),
            helper.make_node("MatMul", [f"active{k}", f"down{k}"], [f"change{k}"]),
            helper.make_node("Add", [f"x{k}", f"change{k}"], [f"x{k + 1}"]),
        ]
    ends = [
        [helper.make_tensor_value_info(f"x{k}", onnx.TensorProto.FLOAT, [128, _WIDTH])]
        for k in (0, blocks)
    ]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def _measure(blocks: int) -> tuple[float, int]:
    """What a compile adds to a process that has compiled before, with none of its code cached."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRAPHKILN_CACHE_DIR"] = cache
        graphkiln.compile(residual_stack(1), shapes={"x0": (1, _WIDTH)})
        before, model = peak_resident_bytes(), residual_stack(blocks)
        start = time.perf_counter()
        graphkiln.compile(model, use_banks=False)
        return time.perf_counter() - start, peak_resident_bytes() - before


def main(blocks: Annotated[int, typer.Option(min=1, help="Five nodes each.")] = 100) -> None:
    """Compile a stack of blocks, and one ten times as deep, each in a new process."""
    results = []
    for count in (blocks, 10 * blocks):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(_measure, count).result())
        print(f"{5 * count} nodes: {results[-1][0]:.1f} s, {results[-1][1] / 1e6:.0f} MB")
    time_ratio, memory_ratio = np.divide(results[1], results[0])
    print(f"Ten times as deep: {time_ratio:.1f} times the time, {memory_ratio:.1f} the memory")


if __name__ == "__main__":
    typer.run(main)
