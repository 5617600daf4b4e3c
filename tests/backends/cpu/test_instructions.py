"""What each target's machine code holds, by GNU's disassembler and assembler."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.model import file_of
from tests.backends.cpu.networks import every_template
from tests.export.programs import call
from tests.onnx_models import make_model, node, random


@dataclass(frozen=True)
class Level:
    """`allowed` is the assembler's name for the instructions; `product` is the one in the loop."""

    allowed: str
    product: str
    byte_product: str
    tools: str = "x86_64-linux-gnu-"


_V2 = "generic64+sse4.2+popcnt"
_V3 = f"{_V2}+avx2+fma+f16c+bmi+bmi2"
_V4 = f"{_V3}+avx512f+avx512bw+avx512cd+avx512dq+avx512vl"
_ARM = "aarch64-linux-gnu-"
LEVELS = {
    "x86-64-v2": Level(_V2, r"mulps .*%xmm", r"pmaddwd .*%xmm"),
    "x86-64-avx": Level(f"{_V2}+avx", r"vmulps .*%ymm", r"vpmaddwd .*%xmm"),
    "x86-64-v3": Level(_V3, r"vfmadd\d+ps .*%ymm", r"vpmaddwd .*%ymm"),
    "alderlake": Level(f"{_V3}+avx_vnni", r"vfmadd\d+ps .*%ymm", r"\{vex\} vpdpbusd .*%ymm"),
    "x86-64-v4": Level(_V4, r"vfmadd\d+ps .*%zmm", r"vpmaddwd .*%zmm"),
    "icelake": Level(f"{_V4}+avx512_vnni", r"vfmadd\d+ps .*%zmm", r"vpdpbusd .*%zmm"),
    "cortex-a57": Level("armv8-a", r"fmla v\d+\.4s", r"smlal2? v\d+\.4s", _ARM),
    "neoverse_n1": Level("armv8.2-a+dotprod", r"fmla v\d+\.4s", r"sdot v\d+\.4s", _ARM),
}
_SPILL = re.compile(r"mm\d.*\(%r[sb]p\)|\(%r[sb]p\).*mm\d|\bq\d.*\[(sp|x29)")
_JUMP = re.compile(r"^(?:j\w+|b\.\w+|b|[ct]bn?z) .*?([0-9a-f]+) <")


def disassemble(source, target, folder):
    """The instructions by their addresses."""
    file = file_of(graphkiln.compile(source, target=target, threads=1))
    (folder / "code.so").write_bytes(file.library(0))
    command = [f"{LEVELS[target].tools}objdump", "-d", "-j.text", "--no-show-raw-insn"]
    lines = re.findall(r"(?m)^ *([0-9a-f]+):\t(.*)", call(*command, folder / "code.so"))
    return {int(address, 16): " ".join(text.split()) for address, text in lines}


def straight_loops(code):
    jumps = {at: int(found[1], 16) for at, text in code.items() if (found := _JUMP.match(text))}
    for end, start in jumps.items():
        if start < end and not any(start <= at < end for at in jumps):
            yield [text for at, text in code.items() if start <= at <= end]


@pytest.mark.parametrize("kind", ["floats", "bytes"])
@pytest.mark.parametrize("target", LEVELS)
def test_a_matmuls_inner_loop_has_full_vectors_and_no_spill(target, kind, tmp_path):
    operator, left, weights = "MatMul", np.float32, random(256, 192)
    if kind == "bytes":
        operator, left, weights = "MatMulInteger", np.uint8, (weights * 30).astype(np.int8)
    source = make_model(
        [node(operator, "x,w", "y")], {"x": (left, [120, 256])}, ["y"], {"w": weights}
    )
    level = LEVELS[target]
    product = re.compile(level.byte_product if kind == "bytes" else level.product)
    loops = [
        x
        for x in straight_loops(disassemble(source, target, tmp_path))
        if any(map(product.match, x))
    ]
    assert loops
    for loop in loops:
        assert sum(bool(product.match(text)) for text in loop) >= 8
        assert not [text for text in loop if _SPILL.search(text)]


@pytest.mark.parametrize(
    "target",
    [
        x if x in ("x86-64-avx", "cortex-a57") else pytest.param(x, marks=pytest.mark.full)
        for x in LEVELS
    ],
)
def test_no_instruction_is_from_a_higher_level(target, tmp_path):
    """An assembler that knows only the target's instructions takes all of them back."""
    level, code = LEVELS[target], disassemble(every_template()[0], target, tmp_path)
    texts = {re.sub(r" (#|//) .*", "", text) for text in code.values()}
    plain = sorted(text for text in texts if not re.search(r"<|nop|int3|udf", text))
    assert len(plain) > 1000
    (tmp_path / "code.s").write_text("\n".join(plain) + "\n")
    call(f"{level.tools}as", f"-march={level.allowed}", "code.s", "-o", "code.o", cwd=tmp_path)
