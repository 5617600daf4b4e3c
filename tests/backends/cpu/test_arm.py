"""Every template's NEON code, under emulation, against ONNX Runtime."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import ziglang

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
    model.save(tmp_path / "model.kiln")

    flags = [*target_flags(targets.resolve("aarch64")), "-O2", "-fno-math-errno"]
    flags += ["-fno-stack-protector", f"-I{INCLUDE_FOLDER}", f"-I{RUNTIME_FOLDER}"]
    files = [Path(__file__).with_name("arm_host.c"), *(tmp_path / "aarch64").glob("*.c")]
    for file in files:
        command = [*find_compiler("aarch64").compile, *flags, "-c", file, "-o", f"{file.stem}.o"]
        subprocess.run(command, cwd=tmp_path, check=True)
    linker = [Path(ziglang.__file__).with_name("zig"), "ld.lld", "-o", "program"]
    subprocess.run([*linker, *tmp_path.glob("*.o")], cwd=tmp_path, check=True)

    (expected,) = reference(source, {"x": x})
    weights = bytes(KilnFile.open(tmp_path / "model.kiln").weights)
    request = struct.pack("<3q", len(weights), x.nbytes, expected.nbytes) + weights + x.tobytes()
    command = ["qemu-aarch64", tmp_path / "program"]
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    assert_close(np.frombuffer(reply, np.float32).reshape(expected.shape), expected, 1e-4)
