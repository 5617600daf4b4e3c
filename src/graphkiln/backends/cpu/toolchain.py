"""C sources in, a shared library out."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from graphkiln.backends.cpu import glibc
from graphkiln.backends.cpu.cache import Cache, key_of
from graphkiln.backends.cpu.compilers import execute, find_compiler
from graphkiln.targets import Target, usable_cores

_HERE = Path(__file__).parent
INCLUDE_FOLDER = _HERE / "include"
RUNTIME_FOLDER = _HERE.parents[1] / "runtime" / "native"

_FLAGS = (
    "-std=gnu11",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
    # The generator writes every FMA itself, so results do not depend on the compiler's choices.
    "-ffp-contract=off",
    "-fno-stack-protector",
    "-U_FORTIFY_SOURCE",
    "-ffunction-sections",
    "-Werror=implicit-function-declaration",
)
_BASELINE = {
    "x86_64": ("-march=x86-64",),
    "aarch64": ("-march=armv8-a", "-mno-outline-atomics"),
}

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Source:
    """A translation unit. `name` is for messages. Without `optimize` it is built at -O1."""

    name: str
    text: str
    optimize: bool = True


def build_library(
    sources: Sequence[Source], target: Target, progress: Progress | None = None
) -> bytes:
    """Builds a kernel library. `progress` hears how many sources are done, and of how many.

    Sources may include "abi.h" and the headers in `INCLUDE_FOLDER`. Symbols are hidden unless
    they are declared with default visibility.
    """
    headers = [RUNTIME_FOLDER / "abi.h", *sorted(INCLUDE_FOLDER.glob("*.h"))]
    return _Builder(target.arch, headers).library(sources, target_flags(target), progress)


def build_runtime(arch: str) -> bytes:
    """Builds the native runtime for the baseline instruction set of `arch`."""
    sources = [_read(path) for path in sorted(RUNTIME_FOLDER.glob("*.c"))]
    builder = _Builder(arch, sorted(RUNTIME_FOLDER.glob("*.h")))
    return builder.library(sources, (*_BASELINE[arch], "-mtune=generic", "-D_GNU_SOURCE"), None)


def target_flags(target: Target) -> tuple[str, ...]:
    """Exactly the target's features: a processor's name affects only scheduling."""
    flags = [*_BASELINE[target.arch], f"-mtune={target.tune or 'generic'}"]
    if target.arch == "x86_64":
        for feature in sorted(target.features):
            flags.append("-m" + feature.replace("sse4_", "sse4.").replace("bmi1", "bmi"))
        flags.append(f"-mprefer-vector-width={8 * target.vector_bytes}")
    return tuple(flags)


def _read(path: Path) -> Source:
    return Source(path.name, path.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class _Unit:
    """A source with the flags that it is compiled under, and the cache key of the result."""

    source: Source
    flags: tuple[str, ...]
    key: str


class _Builder:
    """Compiles and links for one architecture, through the cache."""

    def __init__(self, arch: str, headers: Sequence[Path]) -> None:
        self._arch = arch
        self._cache = Cache.default()
        self._compiler = find_compiler(arch)
        self._headers = {path.name: path.read_bytes() for path in headers}
        self._compiler_key = key_of(self._compiler.identity, *self._compiler.compile)
        self._headers_key = key_of(*self._headers, *self._headers.values())

    def library(
        self, sources: Sequence[Source], flags: Sequence[str], progress: Progress | None
    ) -> bytes:
        units = [self._unit(source, flags) for source in sources]
        if self._compiler.bundled:
            units.append(self._unit(_read(_HERE / "builtins.c"), _BASELINE[self._arch]))
        objects = list(dict.fromkeys(unit.key for unit in units))
        scripts = [glibc.version_script(soname, self._arch) for soname in glibc.SYMBOLS]
        key = key_of(*self._compiler.link, *scripts, *objects)

        def report(remaining: int) -> None:
            if progress:
                progress(max(len(sources) - remaining, 0), len(sources))

        library = self._cache.get(key)
        if library is None:
            with self._cache.workspace() as folder:
                for name, text in self._headers.items():
                    (folder / name).write_bytes(text)
                self._compile_all(units, folder, report)
                arguments = [*(f"{name}.o" for name in objects), *self._system_libraries(folder)]
                # A deep graph has more objects than fit on a command line.
                (folder / "arguments").write_text("\n".join(arguments))
                command = [*self._compiler.link, "@arguments"]
                library = self._make(key, f"{key}.so", command, "link the library", folder)
        report(0)
        return library

    def _unit(self, source: Source, flags: Sequence[str]) -> _Unit:
        all_flags = ("-O2" if source.optimize else "-O1", *_FLAGS, *flags)
        key = key_of(self._compiler_key, self._headers_key, *all_flags, source.text)
        return _Unit(source, all_flags, key)

    def _compile_all(
        self, units: Sequence[_Unit], folder: Path, report: Callable[[int], None]
    ) -> None:
        # Longest first, so that no core is left with a long one at the end.
        distinct = {unit.key: unit for unit in units}.values()
        queue = sorted(distinct, key=lambda unit: -len(unit.source.text))
        pool = ThreadPoolExecutor(usable_cores())
        try:
            futures = [pool.submit(self._compile, unit, folder) for unit in queue]
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                report(len(futures) - done)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, unit: _Unit, folder: Path) -> None:
        name = f"{unit.key}.c"
        (folder / name).write_text(unit.source.text, encoding="utf-8", errors="backslashreplace")
        command = [*self._compiler.compile, *unit.flags, "-I.", "-c", name]
        self._make(unit.key, f"{unit.key}.o", command, f"compile {unit.source.name!r}", folder)

    def _system_libraries(self, folder: Path) -> list[str]:
        if not self._compiler.bundled:
            return ["-lm"]
        flags = ("-w", "-fno-builtin", "-fvisibility=default")
        unit = self._unit(Source("glibc.c", glibc.DEFINITIONS), flags)
        self._compile(unit, folder)
        for soname in glibc.SYMBOLS:
            script = glibc.version_script(soname, self._arch)
            (folder / "versions").write_text(script)
            command = [*self._compiler.link, f"-soname={soname}", "--version-script=versions"]
            command.append(f"{unit.key}.o")
            self._make(key_of(*command, script), soname, command, f"link {soname}", folder)
        return list(glibc.SYMBOLS)

    def _make(
        self, key: str, output: str, command: Sequence[str], purpose: str, folder: Path
    ) -> bytes:
        """Leaves `output` in `folder`, from the cache or else by running `command`."""
        data = self._cache.get(key)
        if data is None:
            execute([*command, "-o", output], purpose, folder)
            data = (folder / output).read_bytes()
            self._cache.put(key, data)
        else:
            (folder / output).write_bytes(data)
        return data
