"""A model too big for one ONNX file compiles in little more memory than its weights take."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import graphkiln
from tests.onnx_models import assert_same, make_model, node, random

WIDTH, HIDDEN, LAYERS = 2048, 4096, 13

# What the kernel cannot take back: anonymous pages, and the compiled model's file in memory.
# The pages of files mapped from disk are cache, which the kernel drops as it needs to.
MEASURE = """
import json, re, sys, threading, time
from contextlib import suppress
from pathlib import Path
import graphkiln

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def held():
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:" in str(link.readlink()):
                files[link.stat().st_ino] = link.stat().st_size
    return status("RssAnon") + sum(files.values())

def watch():
    while True:
        samples.append(held())
        time.sleep(0.01)

samples = []
threading.Thread(target=watch, daemon=True).start()
model = graphkiln.compile(sys.argv[1])
print(json.dumps([max(*samples, held()), status("VmHWM")]))
model.save(sys.argv[2])
"""


def write_model(folder, x, dtype):
    """Transformer layers, whose weights get merged and rescaled. Gives their result in NumPy."""
    nodes, casts, weights, generator = [], [], [], np.random.default_rng(0)
    layers = LAYERS * 4 // np.dtype(dtype).itemsize
    with (folder / "weights.bin").open("wb") as file:

        def weight(name, *shape):
            array = generator.random(shape, np.float32)
            array -= 0.5
            array *= 3 / shape[0] ** 0.5 if len(shape) > 1 else 4
            array = array.astype(dtype, copy=False)
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            stored = TensorProto(name=f"stored_{name}", dims=shape, data_type=kind)
            casts.append(node("Cast", stored.name, name, to=TensorProto.FLOAT))
            stored.data_location = TensorProto.EXTERNAL
            stored.external_data.add(key="location", value="weights.bin")
            stored.external_data.add(key="offset", value=str(file.tell()))
            weights.append(stored)
            array.tofile(file)
            return array.astype(np.float32, copy=False)

        for k in range(layers):
            nodes += [
                node("RMSNormalization", f"x{k},scale{k}", f"normal{k}", epsilon=1e-5),
                *(node("MatMul", f"normal{k},to_{part}{k}", f"{part}{k}") for part in "qkv"),
                node("Attention", f"q{k},k{k},v{k}", f"mixed{k}", q_num_heads=1, kv_num_heads=1),
                node("MatMul", f"mixed{k},out{k}", f"h{k}"),
                *(node("MatMul", f"h{k},to_{part}{k}", f"{part}{k}") for part in "ab"),
                node("Sigmoid", f"a{k}", f"gate{k}"),
                node("Mul", f"gate{k},b{k}", f"gated{k}"),
                node("MatMul", f"gated{k},down{k}", f"change{k}"),
                node("Mul", f"change{k},gain{k}", f"scaled{k}"),
                node("Add", f"x{k},scaled{k}", f"x{k + 1}"),
            ]
            rms = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
            normal = x / rms * weight(f"scale{k}", WIDTH)
            query, key, value = (normal @ weight(f"to_{part}{k}", WIDTH, WIDTH) for part in "qkv")
            scores = np.exp(query @ key.mT / WIDTH**0.5)
            h = scores / scores.sum(-1, keepdims=True) @ value @ weight(f"out{k}", WIDTH, WIDTH)
            a, b = (h @ weight(f"to_{part}{k}", WIDTH, HIDDEN) for part in "ab")
            change = b / (1 + np.exp(-a)) @ weight(f"down{k}", HIDDEN, WIDTH)
            x = x + change * weight(f"gain{k}", WIDTH)
    model = make_model(
        casts + nodes, {"x0": (np.float32, (1, "rows", WIDTH))}, [f"x{layers}"], opset=23
    )
    model.graph.initializer.extend(weights)
    onnx.save(model, folder / "model.onnx")
    return x


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_memory_while_compiling(dtype):
    x = random(1, 3, WIDTH)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = write_model(folder, x, dtype)
        size = (folder / "weights.bin").stat().st_size
        assert size > 2**31
        command = [sys.executable, "-c", MEASURE, folder / "model.onnx", folder / "model.kiln"]
        peak, resident = json.loads(subprocess.check_output(command))
        print(f"{size / 1e9:.2f} GB: {peak / size:.2f} times held, {resident / size:.2f} resident")
        results = graphkiln.load(folder / "model.kiln").run({"x0": x})
        assert_same(list(results.values()), [expected], atol=1e-3)
    assert size < peak <= 1.5 * size
