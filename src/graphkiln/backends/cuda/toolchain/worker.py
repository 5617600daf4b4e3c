"""Compiles a kernel with Triton. Only worker processes import this."""

import contextlib
import functools
import importlib
import io
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.runtime.errors import PTXASError

_WARP = 32
_REGISTERS_OF_A_BLOCK, _REGISTERS_OF_A_THREAD = 65536, 255


def compile_kernel(
    folder: Path,
    name: str,
    types: Sequence[str],
    warps: int,
    stages: int,
    capability: int,
    shared_bytes: int,
) -> bytes:
    """The pipeline has fewer than `stages` only if so many would not fit in `shared_bytes`."""
    _configure(folder)
    importlib.invalidate_caches()
    kernel = getattr(importlib.import_module(name), name)
    # Pointers are multiples of 16, which is what lets Triton load vectors.
    aligned = {(k,): [["tt.divisibility", 16]] for k, x in enumerate(types) if x.startswith("*")}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), attrs=aligned)
    facts, cubin = _compile(source, capability, num_warps=warps, num_stages=stages)
    while facts["shared_bytes"] > shared_bytes and stages > 1:
        stages -= 1
        facts, cubin = _compile(source, capability, num_warps=warps, num_stages=stages)
    most = min(_REGISTERS_OF_A_BLOCK // facts["threads"], _REGISTERS_OF_A_THREAD)
    if facts["spilled_bytes"] and facts["registers"] < most:
        # Given no limit, the assembler may spill so that one more block fits a multiprocessor.
        facts, cubin = _compile(
            source, capability, num_warps=warps, num_stages=stages, maxnreg=most
        )
    elif limit := _limit_for_another_block(facts, shared_bytes):
        # The assembler gives up if one instruction alone needs more.
        with contextlib.suppress(PTXASError):
            tight = _compile(source, capability, num_warps=warps, num_stages=stages, maxnreg=limit)
            facts, cubin = (facts, cubin) if tight[0]["spilled_bytes"] else tight
    return json.dumps(facts).encode() + b"\n" + cubin


def _limit_for_another_block(facts: dict[str, int], shared_bytes: int) -> int | None:
    """With so few blocks on a multiprocessor, its tensor cores rest during their other work."""
    blocks = _REGISTERS_OF_A_BLOCK // (facts["threads"] * -(-facts["registers"] // 8) * 8) + 1
    limit = _REGISTERS_OF_A_BLOCK // (blocks * facts["threads"]) // 8 * 8
    has_room = blocks * facts["shared_bytes"] <= shared_bytes
    is_near = limit >= 128 and facts["registers"] <= 1.5 * limit
    return limit if blocks <= 3 and has_room and is_near else None


def _compile(source: ASTSource, capability: int, **settings: int) -> tuple[dict[str, int], bytes]:
    # The generator writes every FMA itself. Another would turn `x * scale - top` into a positive
    # number for the top element of a masked softmax, and its exponential into infinity.
    options = {**settings, "enable_fp_fusion": False}
    # Otherwise libdevice takes a denormal for 0, whose logarithm is infinite.
    options["enable_reflect_ftz"] = False
    with contextlib.redirect_stdout(report := io.StringIO()):
        compiled = triton.compile(source, GPUTarget("cuda", capability, _WARP), options)
    metadata = compiled.metadata
    # The runtime launches every kernel in one way: 64-bit parameters, and then two null pointers.
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    assert re.findall(r"\.param \.[a-z](\d+)", entry) == ["64"] * (len(source.signature) + 2), entry
    assert metadata.global_scratch_size == metadata.profile_scratch_size == 0
    facts = {
        "threads": metadata.num_warps * _WARP,
        "shared_bytes": metadata.shared,
        "registers": _most(r"Used (\d+) registers", report.getvalue()),
        "spilled_bytes": _most(r"(\d+) bytes spill stores", report.getvalue()),
        "cuda_major": int(get_ptxas(capability).version.partition(".")[0]),
    }
    return facts, bytes(compiled.asm["cubin"])


def _most(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))


@functools.cache
def _configure(folder: Path) -> None:
    sys.path.append(str(folder))
    sys.dont_write_bytecode = True
    triton.knobs.cache.dir = str(folder)
    triton.knobs.nvidia.dump_ptxas_log = True
    # Line numbers would put the folder's name in the cubin.
    triton.knobs.compilation.disable_line_info = True
