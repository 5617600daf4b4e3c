"""A process that compiles kernels: for each job on a line of its input, it prints the name."""

import contextlib
import importlib
import io
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_WARP = 32


def compile_kernel(
    name: str, types: Sequence[str], warps: int, stages: int, capability: int
) -> bytes:
    kernel = getattr(importlib.import_module(name), name)
    # Pointers are multiples of 16, which is what lets Triton load vectors.
    aligned = {(k,): [["tt.divisibility", 16]] for k, x in enumerate(types) if x.startswith("*")}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), attrs=aligned)
    # The generator writes every FMA itself. Another would turn `x * scale - top` into a positive
    # number for the top element of a masked softmax, and its exponential into infinity.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
    with contextlib.redirect_stdout(report := io.StringIO()):
        compiled = triton.compile(source, GPUTarget("cuda", capability, _WARP), options)
    metadata = compiled.metadata
    assert metadata.global_scratch_size == metadata.profile_scratch_size == 0
    facts = {
        "threads": metadata.num_warps * _WARP,
        "shared_bytes": metadata.shared,
        "registers": _most(r"Used (\d+) registers", report.getvalue()),
        "spilled_bytes": _most(r"(\d+) bytes spill stores", report.getvalue()),
    }
    return json.dumps(facts).encode() + b"\n" + bytes(compiled.asm["cubin"])


def _most(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))


def main(folder: Path) -> None:
    sys.path.append(str(folder))
    sys.dont_write_bytecode = True
    triton.knobs.cache.dir = str(folder)
    triton.knobs.nvidia.dump_ptxas_log = True
    # Line numbers would put the folder's name in the cubin.
    triton.knobs.compilation.disable_line_info = True
    for line in sys.stdin:
        name, *settings = json.loads(line)
        importlib.invalidate_caches()
        (folder / f"{name}.built").write_bytes(compile_kernel(name, *settings))
        print(f"\n{name}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
