"""C sources in; objects and libraries out."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from graphkiln import host
from graphkiln.cache import Cache, key_of
from graphkiln.errors import TargetError
from graphkiln.runtime.format.container import Library
from graphkiln.targets import Target
from graphkiln.toolchain import glibc
from graphkiln.toolchain.compilers import Compiler, bundled_tool, execute, find_compiler

_HERE = Path(__file__).parent
INCLUDE_FOLDER = _HERE.parent / "backends" / "cpu" / "include"
RUNTIME_FOLDER = _HERE.parent / "runtime" / "native"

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
class CSource:
    """A translation unit. `name` is for messages. Without `optimize` it is built at -O1."""

    name: str
    text: str
    optimize: bool = True


def build_library(
    sources: Sequence[CSource], target: Target, progress: Progress | None = None
) -> Library:
    """Builds a kernel library. `progress` gets the number of sources done, and the total.

    Sources may include "abi.h" and the headers in `INCLUDE_FOLDER`. Symbols are hidden unless
    they are declared with default visibility.
    """
    headers = _contents([RUNTIME_FOLDER / "abi.h", *INCLUDE_FOLDER.glob("*.h")])
    builder = _Builder(target.arch, headers)
    units = [builder.unit(source, target_flags(target)) for source in sources]
    if builder.compiler.bundled:
        units.append(builder.unit(_read(_HERE / "builtins.c"), _BASELINE[target.arch]))
    objects = builder.objects(units, len(sources), progress)
    return Library(builder.link(objects), tuple(objects))


def baseline_objects(
    sources: Sequence[CSource], headers: Mapping[str, str], arch: str
) -> list[bytes]:
    """For the lowest instruction set of `arch`. Sources may include the runtime's headers too."""
    builder = _Builder(arch, {**_contents(RUNTIME_FOLDER.glob("*.h")), **headers})
    flags = (*_BASELINE[arch], "-mtune=generic", "-D_GNU_SOURCE")
    return builder.objects([builder.unit(source, flags) for source in sources], len(sources), None)


def runtime_objects(arch: str) -> list[bytes]:
    return baseline_objects([_read(x) for x in sorted(RUNTIME_FOLDER.glob("*.c"))], {}, arch)


def build_runtime(arch: str) -> bytes:
    # Never unloaded, since its threads and its fork handler outlive any model.
    return _Builder(arch, {}).link(runtime_objects(arch), "-znodelete")


def link_shared(objects: Mapping[str, bytes], arch: str, soname: str) -> bytes:
    """A library that is never unloaded, since the runtime's threads stay."""
    return _Builder(arch, {}).link(list(objects.values()), f"-soname={soname}", "-znodelete")


def combine(objects: Sequence[bytes]) -> bytes:
    """Several objects as one."""
    members = {f"{position}.o": data for position, data in enumerate(objects)}
    return _run_on(members, [*bundled_tool("ld.lld"), "-r", "-o"], "combine the objects")


def archive(objects: Mapping[str, bytes]) -> bytes:
    return _run_on(objects, [*bundled_tool("ar"), "--format=gnu", "rcsD"], "make a static library")


def _run_on(files: Mapping[str, bytes], command: Sequence[str], purpose: str) -> bytes:
    """Runs a command that takes the name of its result, and then those of the files."""
    with Cache.default().workspace() as folder:
        execute([*command, "result", _listed(files, folder)], purpose, folder)
        return (folder / "result").read_bytes()


def _listed(files: Mapping[str, bytes], folder: Path) -> str:
    """Writes files, and a response file that lists them: a command line may be too short."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (folder / "arguments").write_text("\n".join(files))
    return "@arguments"


def target_flags(target: Target) -> tuple[str, ...]:
    """Exactly the target's features: a processor's name affects only scheduling."""
    flags = [*_BASELINE[target.arch], f"-mtune={_tuning(find_compiler(target.arch), target.tune)}"]
    if target.arch == "x86_64":
        for feature in sorted(target.features):
            flags.append("-m" + feature.replace("sse4_", "sse4.").replace("bmi1", "bmi"))
        flags.append(f"-mprefer-vector-width={8 * target.vector_bytes}")
    return tuple(flags)


@functools.cache
def _tuning(compiler: Compiler, processor: str | None) -> str:
    """A system compiler may be older than the processor."""
    if processor and not compiler.bundled:
        trial = [*compiler.compile, f"-mtune={processor}", "-fsyntax-only", "-xc", "-"]
        try:
            execute(trial, f"schedule for {processor}")
        except TargetError:
            return "generic"
    return processor or "generic"


def _contents(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(paths)}


def _read(path: Path) -> CSource:
    return CSource(path.name, path.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class _Unit:
    """A source with the flags that it is compiled under, and the cache key of the result."""

    source: CSource
    flags: tuple[str, ...]
    key: str


class _Builder:
    """Compiles and links for one architecture, through the cache."""

    def __init__(self, arch: str, headers: Mapping[str, str]) -> None:
        self.compiler = find_compiler(arch)
        self._arch = arch
        self._cache = Cache.default()
        self._headers = headers
        self._compiler_key = key_of(self.compiler.identity, *self.compiler.compile)
        self._headers_key = key_of(*headers, *headers.values())

    def unit(self, source: CSource, flags: Sequence[str]) -> _Unit:
        all_flags = ("-O2" if source.optimize else "-O1", *_FLAGS, *flags)
        key = key_of(self._compiler_key, self._headers_key, *all_flags, source.text)
        return _Unit(source, all_flags, key)

    def objects(self, units: Sequence[_Unit], total: int, progress: Progress | None) -> list[bytes]:
        """An object file for each distinct unit."""
        made = {unit.key: self._cache.get(unit.key) for unit in units}
        missing = {unit.key: unit for unit in units if made[unit.key] is None}
        if missing:
            with self._cache.workspace() as folder:
                for name, text in self._headers.items():
                    (folder / name).write_text(text, encoding="utf-8")
                for done, (key, data) in enumerate(self._compile_all(missing.values(), folder), 1):
                    made[key] = data
                    if progress:
                        progress(max(total - len(missing) + done, 0), total)
        if progress:
            progress(total, total)
        return [data for data in made.values() if data is not None]

    def link(self, objects: Sequence[bytes], *options: str) -> bytes:
        command = [
            *self.compiler.link,
            *(x if self.compiler.bundled else f"-Wl,{x}" for x in options),
        ]
        scripts = [glibc.version_script(soname, self._arch) for soname in glibc.SYMBOLS]
        key = key_of(self.compiler.identity, *command, *scripts, *objects)
        if (library := self._cache.get(key)) is not None:
            return library
        with self._cache.workspace() as folder:
            listed = _listed({f"{k}.o": data for k, data in enumerate(objects)}, folder)
            command += [listed, *self._system_libraries(folder)]
            return self._make(key, "library.so", command, "link the library", folder)

    def _compile_all(self, units: Iterable[_Unit], folder: Path) -> Iterator[tuple[str, bytes]]:
        # Longest first, so that no core is left with a long one at the end.
        queue = sorted(units, key=lambda unit: -len(unit.source.text))
        pool = ThreadPoolExecutor(host.usable_cpus(), initializer=host.unbind_thread)
        try:
            keys = {pool.submit(self._compile, unit, folder): unit.key for unit in queue}
            for future in as_completed(keys):
                yield keys[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, unit: _Unit, folder: Path) -> bytes:
        name = f"{unit.key}.c"
        (folder / name).write_text(unit.source.text, encoding="utf-8", errors="backslashreplace")
        command = [*self.compiler.compile, *unit.flags, "-I.", "-c", name]
        return self._make(
            unit.key, f"{unit.key}.o", command, f"compile {unit.source.name!r}", folder
        )

    def _system_libraries(self, folder: Path) -> list[str]:
        if not self.compiler.bundled:
            return ["-lm"]
        flags = ("-w", "-fno-builtin", "-fvisibility=default")
        unit = self.unit(CSource("glibc.c", glibc.DEFINITIONS), flags)
        self._compile(unit, folder)
        for soname in glibc.SYMBOLS:
            script = glibc.version_script(soname, self._arch)
            (folder / "versions").write_text(script)
            command = [*self.compiler.link, f"-soname={soname}", "--version-script=versions"]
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
