"""Writing the .kiln container."""

import hashlib
import io
import json
import os
import weakref
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.runtime.format.container import (
    ABI_VERSION,
    ALIGNMENT,
    CHECKSUM,
    FORMAT_VERSION,
    HEADER,
    MAGIC,
    WEIGHTS_OFFSET,
    Index,
    KilnFile,
    Library,
    Section,
)
from graphkiln.runtime.format.manifest import Manifest, to_json
from graphkiln.runtime.memfd import memfd_create


class KilnWriter:
    """Streams a model into an anonymous file: first its weights, one by one, then all the rest."""

    def __init__(self) -> None:
        self._file = os.fdopen(memfd_create("graphkiln-model"), "wb")
        self._close = weakref.finalize(self, self._file.close)
        self._file.seek(WEIGHTS_OFFSET)
        self._offsets: dict[bytes, int] = {}
        self._weights_crc32 = 0

    def add_weight(self, array: NDArray[Any]) -> int:
        """Stores the elements in row-major order, and gives their offset from `gk_call.weights`."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self._file.tell() - WEIGHTS_OFFSET
            for part in (data, bytes(-len(data) % ALIGNMENT)):
                self._file.write(part)
                self._weights_crc32 = zlib.crc32(part, self._weights_crc32)
        return self._offsets[digest]

    def finish(
        self, manifest: Manifest, libraries: Sequence[Library], runtimes: Mapping[str, bytes]
    ) -> KilnFile:
        """Takes a library for each of the manifest's variants, and runtimes by `runtime_key`."""
        index = Index(
            manifest,
            Section(WEIGHTS_OFFSET, self._file.tell() - WEIGHTS_OFFSET, self._weights_crc32),
            tuple(self._append(library.shared) for library in libraries),
            tuple(self._append(_zipped(library.objects)) for library in libraries),
            {key: self._append(runtime) for key, runtime in runtimes.items()},
        )
        at = self._append(json.dumps(to_json(index), separators=(",", ":")).encode())
        size = self._file.tell()
        header = HEADER.pack(MAGIC, FORMAT_VERSION, ABI_VERSION, size, at.offset, at.size, at.crc32)
        self._file.seek(0)
        self._file.write(header + CHECKSUM.pack(zlib.crc32(header)))
        self._file.flush()
        try:
            return KilnFile(self._file.fileno(), "the compiled model")
        finally:
            self._close()

    def _append(self, data: bytes) -> Section:
        section = Section(self._file.tell(), len(data), zlib.crc32(data))
        self._file.write(data)
        return section


def _zipped(objects: Sequence[bytes]) -> bytes:
    """Members bear no date, so that equal models give equal files."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for position, data in enumerate(objects):
            archive.writestr(zipfile.ZipInfo(f"{position}.o"), data, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()
