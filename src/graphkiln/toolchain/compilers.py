"""The command lines of the bundled C compiler, and of a system one."""

import functools
import importlib.metadata
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphkiln.errors import TargetError

_HEADER_FAMILY = {"x86_64": "x86", "aarch64": "aarch64"}
_LINK_FLAGS = ("--no-undefined", "--as-needed", "--gc-sections", "--hash-style=gnu", "-znow")


@dataclass(frozen=True)
class Compiler:
    """`identity` changes whenever the output might. A bundled compiler brings no libraries."""

    identity: str
    compile: tuple[str, ...]
    link: tuple[str, ...]
    bundled: bool


def _zig_folder() -> Path:
    # A machine that compiles only for GPUs can do without it.
    import ziglang

    return Path(ziglang.__file__).parent


def bundled_tool(name: str) -> tuple[str, ...]:
    return str(_zig_folder() / "zig"), name


def find_compiler(arch: str) -> Compiler:
    command = os.environ.get("GRAPHKILN_CC", "").strip()
    return _system(command, arch) if command else _bundled(arch)


def execute(command: Sequence[str], purpose: str, folder: Path | None = None) -> str:
    """Runs a tool and returns what it printed. `purpose` completes "cannot ..."."""
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "TMPDIR": str(folder)} if folder else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise TargetError(
            f"cannot {purpose}: '{command[0]}' does not start ({error.strerror})."
        ) from error
    if result.returncode:
        report = "\n".join(result.stderr.splitlines()[:40])
        raise TargetError(
            f"cannot {purpose}: '{command[0]}' ended with status {result.returncode}.\n{report}"
        )
    return result.stdout


@functools.cache
def _bundled(arch: str) -> Compiler:
    # `zig cc` would keep a cache of its own and build a C library at its first link. Its clang
    # and lld do neither, but must be told where the headers are.
    family = _HEADER_FAMILY[arch]
    libc = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    headers = [
        _zig_folder() / "lib/include",
        *(_zig_folder() / "lib/libc/include" / name for name in libc),
    ]
    zig = str(_zig_folder() / "zig")
    return Compiler(
        identity=f"ziglang {importlib.metadata.version('ziglang')} {arch}",
        compile=(
            zig,
            "clang",
            f"--target={arch}-linux-gnu",
            "--no-default-config",
            "-nostdinc",
            "-D__GLIBC_MINOR__=27",
            *(f"-isystem{folder}" for folder in headers),
        ),
        link=(zig, "ld.lld", "-shared", "--threads=1", "--eh-frame-hdr", *_LINK_FLAGS),
        bundled=True,
    )


@functools.cache
def _system(command: str, arch: str) -> Compiler:
    try:
        program, *arguments = shlex.split(command)
    except ValueError as error:
        raise TargetError(f"GRAPHKILN_CC={command!r} is not a command: {error}.") from error
    program = os.path.expanduser(program)  # noqa: PTH111 (Path's would drop a leading "./")
    # Builds run in another folder, where a relative path would name something else.
    cc = (str(Path(program).absolute()) if "/" in program else program, *arguments)
    purpose = f"use the compiler in GRAPHKILN_CC={command!r}"
    machine = execute([*cc, "-dumpmachine"], purpose).strip()
    if machine.partition("-")[0] != arch:
        raise TargetError(
            f"GRAPHKILN_CC={command!r} builds for {machine}, but the target is {arch}. "
            "Unset it to use the bundled compiler, which builds for every target."
        )
    return Compiler(
        identity=execute([*cc, "--version"], purpose),
        compile=cc,
        link=(*cc, "-shared", "-static-libgcc", "-pthread", "-Wl," + ",".join(_LINK_FLAGS)),
        bundled=False,
    )
