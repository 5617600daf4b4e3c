"""Reading the .kiln container. docs/file-format.md gives its layout."""

import functools
import io
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphkiln.errors import FormatError, InputError
from graphkiln.runtime.atomic import write_atomically
from graphkiln.runtime.manifest import Manifest, count, mapping_of, record, tuple_of
from graphkiln.runtime.memfd import memfd_create
from graphkiln.targets import CUDA

MAGIC = b"\x89KILN\r\n\x1a"
FORMAT_VERSION = 1
ABI_VERSION = 2
WEIGHTS_OFFSET = 4096
ALIGNMENT = 64

# Magic, format version, ABI version, file size, and the index's offset, size and checksum.
HEADER = struct.Struct("<8sIIQQQI")
CHECKSUM = struct.Struct("<I")

_REBUILD = "Copy it again, or compile the model again."


@dataclass(frozen=True)
class Section:
    offset: int
    size: int
    crc32: int


@dataclass(frozen=True)
class Library:
    """A variant's code: linked, for loading, and as objects, for linking into other programs."""

    shared: bytes
    objects: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Index:
    """The file's table of contents. `libraries` and `objects` are in the order of the variants."""

    manifest: Manifest
    weights: Section
    libraries: tuple[Section, ...]
    objects: tuple[Section, ...]
    runtimes: Mapping[str, Section]


_section = record(Section, offset=count, size=count, crc32=count)
_index = record(
    Index,
    manifest=Manifest.from_json,
    weights=_section,
    libraries=tuple_of(_section),
    objects=tuple_of(_section),
    runtimes=mapping_of(_section),
)


class KilnFile:
    """A mapped .kiln file whose manifest and code have passed their checks.

    The mapping lasts as long as this object. `name` is how messages refer to the file.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        index = self._read_header(descriptor)
        self.data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._index = self._read_index(index)
        self.manifest = self._index.manifest
        for sections in (self._index.libraries, self._index.objects):
            for variant, section in zip(self.manifest.variants, sections, strict=True):
                self._check(section, f"the code for {variant.target}")
        for arch, section in self._index.runtimes.items():
            self._check(section, f"the runtime for {arch}")

    @staticmethod
    def open(path: str | os.PathLike[str]) -> "KilnFile":
        name = repr(str(_as_path(path)))
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return KilnFile(descriptor, name)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise FormatError(f"cannot read {name}: {error.strerror}.") from error

    @staticmethod
    def from_bytes(data: bytes) -> "KilnFile":
        with os.fdopen(memfd_create("graphkiln-model"), "wb") as file:
            file.write(data)
            file.flush()
            return KilnFile(file.fileno(), "the model")

    def library(self, variant: int) -> memoryview:
        return self._contents(self._index.libraries[variant])

    def objects(self, variant: int) -> list[bytes]:
        import zipfile

        with zipfile.ZipFile(io.BytesIO(self._contents(self._index.objects[variant]))) as archive:
            return [archive.read(member) for member in archive.infolist()]

    def runtime(self, arch: str) -> memoryview:
        return self._contents(self._index.runtimes[arch])

    @property
    def weights(self) -> memoryview:
        return self._contents(self._index.weights)

    @functools.cached_property
    def weights_address(self) -> int:
        return np.frombuffer(self.data, np.uint8).ctypes.data + self._index.weights.offset

    def verify_weights(self) -> None:
        self._check(self._index.weights, "the weights")

    def save(self, path: str | os.PathLike[str]) -> None:
        target = _as_path(path)
        try:
            if target.exists() and not target.is_file():
                raise FormatError(f"cannot write {str(target)!r}: it is not a regular file.")
            write_atomically(target, self.data, durable=True)
        except OSError as error:
            raise FormatError(f"cannot write {str(target)!r}: {error.strerror}.") from error

    def _read_header(self, descriptor: int) -> Section:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise FormatError(f"{self.name} is {kind}, not a .kiln file.")
        start = os.pread(descriptor, 256, 0)
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise FormatError(f"{self.name} {_describe_foreign(start)}")
        if len(start) < HEADER.size + CHECKSUM.size:
            raise FormatError(f"{self.name} is cut short, after {len(start)} bytes. {_REBUILD}")
        _, version, abi_version, size, *index = HEADER.unpack_from(start)
        if version > FORMAT_VERSION:
            raise self._too_new("format", version, FORMAT_VERSION)
        if CHECKSUM.unpack_from(start, HEADER.size)[0] != zlib.crc32(start[: HEADER.size]):
            raise self._damaged("the checksum of the header does not match")
        if abi_version > ABI_VERSION:
            raise self._too_new("runtime", abi_version, ABI_VERSION)
        if version < 1 or abi_version < 1:
            raise self._damaged("the header gives version 0")
        if status.st_size < size:
            raise FormatError(
                f"{self.name} is cut short: it has {status.st_size:,} of its {size:,} bytes. "
                f"{_REBUILD}"
            )
        if status.st_size > size:
            raise self._damaged(f"it has {status.st_size:,} bytes in place of {size:,}")
        self.abi_version: int = abi_version
        return Section(*index)

    def _read_index(self, section: Section) -> Index:
        self._check(section, "the manifest")
        try:
            index = _index(json.loads(bytes(self._contents(section))))
        except (ValueError, RecursionError) as error:
            raise self._damaged("the manifest is not JSON") from error
        except FormatError as error:
            raise self._damaged(str(error)) from error
        variants = index.manifest.variants
        if {len(index.libraries), len(index.objects)} != {len(variants)} or any(
            variant.arch not in (*index.runtimes, CUDA) for variant in variants
        ):
            raise self._damaged("the code for one of its targets is missing")
        if index.weights.offset % ALIGNMENT or len(self._contents(index.weights)) != (
            index.weights.size
        ):
            raise self._damaged("the weights are not where the manifest says")
        return index

    def _contents(self, section: Section) -> memoryview:
        return self.data[section.offset : section.offset + section.size]

    def _check(self, section: Section, what: str) -> None:
        contents = self._contents(section)
        if len(contents) != section.size or zlib.crc32(contents) != section.crc32:
            raise self._damaged(f"the checksum of {what} does not match")

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.name} is damaged: {cause}. {_REBUILD}")

    def _too_new(self, what: str, found: int, known: int) -> FormatError:
        return FormatError(
            f"{self.name} has {what} version {found}, but this graphkiln knows only up to {known}. "
            "Upgrade graphkiln, or compile the model again with this one."
        )


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"expected the path of a .kiln file, but got {path!r:.60}.")
    return Path(os.fsdecode(path))


def _describe_foreign(start: bytes) -> str:
    if not start:
        return f"is empty. {_REBUILD}"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
    if start.lstrip().startswith(b"<"):
        return "is a web page, not a .kiln file. Download the file itself."
    return "is not a .kiln file. If it is a source model, make one with `graphkiln compile`."
