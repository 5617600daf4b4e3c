"""Every template's NEON code, under emulation, against ONNX Runtime."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import ziglang
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import graphkiln
from graphkiln import targets
from graphkiln.backends.cpu.compilers import find_compiler
from graphkiln.backends.cpu.toolchain import INCLUDE_FOLDER, RUNTIME_FOLDER, target_flags
from graphkiln.runtime.container import KilnFile
from tests.backends.cpu.machines import assert_close, kernel_names
from tests.onnx_models import make_model, node, random, reference


def network():
    nodes = [
        node("Conv", "x,stem", "a", pads=[1] * 4, strides=[2, 2]),
        node("HardSwish", "a", "b"),
        node("Conv", "b,full", "c", pads=[1] * 4),
        node("Conv", "c,each", "d", pads=[2] * 4, group=46),
        node("MaxPool", "d", "e", kernel_shape=[3, 3], strides=[2, 2]),
        node("Reshape", "e,flat", "f"),
        node("Transpose", "f", "tokens", perm=[0, 2, 1]),
        node("LayerNormalization", "tokens,scale", "normed"),
        node("MatMul", "normed,project", "g"),
        node("Gelu", "g", "h"),
        node("Attention", "h,h,h", "y", q_num_heads=3, kv_num_heads=3, is_causal=1),
    ]
    shapes = {"stem": (32, 3, 3, 3), "full": (46, 32, 3, 3), "each": (46, 1, 5, 5)}
    shapes |= {"scale": (46,), "project": (46, 66)}
    weights = {name: random(*shape) / 4 for name, shape in shapes.items()}
    x = random(1, 3, 60, 70)
    return make_model(nodes, {"x": x}, ["y"], {**weights, "flat": [1, 46, -1]}, opset=23), x


def test_a_network_of_every_template(tmp_path):
    source, x = network()
    model = graphkiln.compile(source, target="aarch64", threads=2, dump_dir=tmp_path)
    for template in ("conv", "winograd", "depthwise", "reduce", "matmul", "attention"):
        assert any(template in name for name in kernel_names(model))
    (expected,) = reference(source, {"x": x})
    assert_close(emulate(model, tmp_path, "aarch64", x, expected), expected, 1e-4)


@pytest.mark.parametrize(("target", "has_dot"), [("cortex-a57", False), ("cortex-a76", True)])
def test_products_of_bytes(tmp_path, target, has_dot):
    draw = np.random.default_rng(0)
    nodes = [
        node("ConvInteger", "x,filters,zero", "a", pads=[1] * 4),
        node("Cast", "a", "b", to=TensorProto.UINT8),
        node("MatMulInteger", "b,matrix,zero", "y"),
    ]
    shapes = {"filters": (21, 6, 3, 3), "matrix": (30, 23)}
    weights = {name: draw.integers(-128, 128, shape, np.int8) for name, shape in shapes.items()}
    x = draw.integers(0, 256, (1, 6, 9, 30), np.uint8)
    source = make_model(nodes, {"x": x}, ["y"], {**weights, "zero": np.uint8(77)})
    model = graphkiln.compile(source, target=target, threads=2, dump_dir=tmp_path)
    assert any("fma_sdot" in c.read_text() for c in (tmp_path / target).glob("*.c")) == has_dot
    (expected,) = ReferenceEvaluator(source).run(None, {"x": x})
    np.testing.assert_array_equal(emulate(model, tmp_path, target, x, expected), expected)


def emulate(model, tmp_path, target, x, like):
    """Runs the sources that were dumped in `tmp_path`."""
    model.save(tmp_path / "model.kiln")

    flags = [*target_flags(targets.resolve("aarch64")), "-O2", "-fno-math-errno"]
    flags += ["-fno-stack-protector", f"-I{INCLUDE_FOLDER}", f"-I{RUNTIME_FOLDER}"]
    files = [Path(__file__).with_name("arm_host.c"), *(tmp_path / target).glob("*.c")]
    for file in files:
        command = [*find_compiler("aarch64").compile, *flags, "-c", file, "-o", f"{file.stem}.o"]
        subprocess.run(command, cwd=tmp_path, check=True)
    linker = [Path(ziglang.__file__).with_name("zig"), "ld.lld", "-o", "program"]
    subprocess.run([*linker, *tmp_path.glob("*.o")], cwd=tmp_path, check=True)

    weights = bytes(KilnFile.open(tmp_path / "model.kiln").weights)
    request = struct.pack("<3q", len(weights), x.nbytes, like.nbytes) + weights + x.tobytes()
    command = [
        "qemu-aarch64",
        "-cpu",
        target.replace("aarch64", "cortex-a53"),
        tmp_path / "program",
    ]
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(reply, like.dtype).reshape(like.shape)
