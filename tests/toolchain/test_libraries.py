import ctypes
import os
import random
import re
import shlex
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from graphkiln.errors import TargetError
from graphkiln.runtime.cpu.binding import open_library
from graphkiln.targets import LEVELS, resolve
from graphkiln.toolchain import glibc, libraries
from graphkiln.toolchain.libraries import CSource, build_library, build_runtime
from tests import tools

ARCH = os.uname().machine
LOWEST = next(level for level in LEVELS if level.arch == ARCH)
FOREIGN = next(level for level in LEVELS if level.arch != ARCH)
PUBLIC = '__attribute__((visibility("default"))) '


def load(*texts, target=LOWEST, progress=None):
    sources = [CSource(f"source {i}", text) for i, text in enumerate(texts)]
    return open_library(memoryview(build_library(sources, target, progress).shared))


def show(tmp_path, library, *command):
    tools.require(command[0])
    (tmp_path / "library.so").write_bytes(library)
    return subprocess.check_output([*command, tmp_path / "library.so"], text=True)


@pytest.mark.parametrize("compiler", ["", "gcc"])
def test_sources_link_with_each_other_and_libm(monkeypatch, compiler):
    if compiler:
        tools.require(compiler)
    monkeypatch.setenv("GRAPHKILN_CC", compiler)
    reports = []
    library = load(
        '#include <math.h>\n#include "abi.h"\nint root(int x) { return cbrt(x) + GK_ALIGNMENT; }',
        f"int root(int); {PUBLIC} int entry(int x) {{ return root(x); }}",
        progress=lambda *report: reports.append(report),
    )
    assert library.entry(1001) == 74
    assert not hasattr(library, "root")
    assert (reports[-1], reports) == ((2, 2), sorted(reports))
    assert open_library(memoryview(build_runtime(ARCH))).gk_has_feature(b"future") == 0


def test_a_system_compiler_may_be_older_than_the_processor(monkeypatch):
    tools.require("gcc")
    monkeypatch.setenv("GRAPHKILN_CC", "gcc")
    assert load(f"{PUBLIC} int f(void) {{ return 7; }}", target=replace(LOWEST, tune="future")).f()
    known = replace(LOWEST, tune={"x86_64": "haswell", "aarch64": "cortex-a57"}[ARCH])
    assert f"-mtune={known.tune}" in libraries.target_flags(known)


def test_only_what_changed_is_built_and_only_in_the_cache(tmp_path, monkeypatch):
    for name in ("GRAPHKILN_CACHE_DIR", "HOME", "XDG_CACHE_HOME", "TMPDIR", "PATH"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(libraries, "INCLUDE_FOLDER", tmp_path)
    execute, purposes = libraries.execute, []

    def record(command, purpose, folder):
        purposes.append(purpose)
        return execute(command, purpose, folder)

    def build(first, second):
        purposes.clear()
        (tmp_path / "value.h").write_text(f"#define VALUE {first}")
        entry = f'#include "value.h"\nint g(void); {PUBLIC} int f(void) {{ return VALUE + g(); }}'
        return load(entry, f"int g(void) {{ return {second}; }}").f()

    monkeypatch.setattr(libraries, "execute", record)
    assert build(1, 10) == 11
    assert (build(1, 10), purposes) == (11, [])
    assert (build(1, 20), purposes) == (21, ["compile 'source 1'", "link the library"])
    assert build(2, 20) == 22
    assert sorted(path.name for path in tmp_path.iterdir()) == ["GRAPHKILN_CACHE_DIR", "value.h"]
    assert not list(tmp_path.glob("*/cpu/*.tmp"))


def test_failures_name_their_cause(monkeypatch):
    with pytest.raises(TargetError, match=r"(?s)cannot compile 'source 0'.*undeclared"):
        load("int f(void) { return missing; }")
    with pytest.raises(TargetError, match="undefined symbol: absent"):
        load(f"int absent(void); {PUBLIC} int f(void) {{ return absent(); }}")
    monkeypatch.setenv("GRAPHKILN_CC", shlex.join(tools.c_compiler()))
    with pytest.raises(TargetError, match=f"but the target is {FOREIGN.arch}"):
        load("", target=FOREIGN)
    monkeypatch.setenv("GRAPHKILN_CC", "no-such-compiler")
    with pytest.raises(TargetError, match="GRAPHKILN_CC='no-such-compiler'"):
        load("")


@pytest.mark.skipif(ARCH != "x86_64", reason="objdump reads only its own architecture")
@pytest.mark.parametrize(
    ("name", "widest"),
    [("x86-64-v2", "x"), ("x86-64-avx", "y"), ("zen3", "y"), ("x86-64-v4", "z"), ("icelake", "z")],
)
def test_code_has_the_targets_width_and_no_implicit_fma(tmp_path, name, widest):
    text = PUBLIC + "void f(float *x) { for (int i = 0; i < 4096; i++) x[i] = x[i] * x[i] + 1; }"
    listing = show(
        tmp_path, build_library([CSource("f", text)], resolve(name)).shared, "objdump", "-d"
    )
    assert max(re.findall(r"%([xyz])mm", listing)) == widest
    assert "fmadd" not in listing


@pytest.mark.parametrize(("arch", "machine"), [("x86_64", "X86-64"), ("aarch64", "AArch64")])
def test_the_runtime_builds_for_an_old_glibc_on_each_architecture(tmp_path, arch, machine):
    listing = show(tmp_path, build_runtime(arch), "readelf", "--file-header", "--version-info")
    assert machine in listing
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 27


def test_every_stand_in_is_in_the_real_glibc():
    names = [name for library in glibc.SYMBOLS.values() for name in library]
    declarations = "".join(f'void f_{name}(void) __asm__("{name}");' for name in names)
    table = f"{PUBLIC} void *table[] = {{{', '.join(f'f_{name}' for name in names)}}};"
    assert all((ctypes.c_void_p * len(names)).in_dll(load(declarations + table), "table"))


def convert(values, source, result, dtype):
    library = load(
        f"{PUBLIC} void f({source} *x, {result} *y, int n) {{ while (n--) y[n] = x[n]; }}"
    )
    results = np.empty(len(values), dtype)
    library.f(values.ctypes, results.ctypes, len(values))
    return results


@pytest.mark.parametrize(
    ("wide", "narrow", "wide_dtype", "narrow_dtype"),
    [
        ("float", "_Float16", np.float32, np.float16),
        ("double", "_Float16", np.float64, np.float16),
        ("float", "__bf16", np.float32, ml_dtypes.bfloat16),
    ],
)
def test_half_conversions_without_an_instruction(wide, narrow, wide_dtype, narrow_dtype):
    every = np.arange(2**16, dtype=np.uint16).view(narrow_dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(wide_dtype)
        np.testing.assert_array_equal(convert(every, narrow, wide, wide_dtype), exact)
        ties = exact[:-1] / 2 + exact[1:] / 2
        beside = [np.nextafter(ties, wide_dtype(side)) for side in (np.inf, -np.inf)]
        values = np.concatenate([exact, ties, *beside, exact * 1.0003, exact * 1e9, exact / 1e9])
        results = convert(values, wide, narrow, narrow_dtype).astype(wide_dtype)
        np.testing.assert_array_equal(results, values.astype(narrow_dtype).astype(wide_dtype))


def test_wide_division():
    library = load(PUBLIC + "void f(__int128 *x) { x[2] = x[0] / x[1]; x[3] = x[0] % x[1]; }")
    draw = random.Random(0)
    for _ in range(300):
        a, b = (draw.choice([-1, 1]) * (draw.getrandbits(draw.randint(1, 126)) + 1) for _ in "ab")
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        words = [x.to_bytes(16, "little", signed=True) for x in (a, b, quotient, a - quotient * b)]
        buffer = ctypes.create_string_buffer(b"".join(words[:2]), 64)
        library.f(buffer)
        assert buffer.raw == b"".join(words)
