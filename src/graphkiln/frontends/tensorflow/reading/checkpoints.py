"""The variables of a SavedModel: a sorted table of names, which points into files of raw bytes."""

import io
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.tensorflow.graph.attributes import Array, dtype_of
from graphkiln.frontends.tensorflow.reading.files import read_part
from graphkiln.frontends.tensorflow.reading.messages import CLASSES

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MASK_OFFSET = 0xA282EAD8


def masked_crc32c(content: bytes) -> int:
    """Checkpoints store the CRC rotated and offset, as LevelDB does."""
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) % 2**32


def _varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _block(table: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    """Each key starts with some of the one before. A list of restart points ends the block."""
    start, size = _varint(handle), _varint(handle)
    block, trailer = table[start : start + size], table[start + size : start + size + 5]
    if trailer[0] or masked_crc32c(block + trailer[:1]) != int.from_bytes(trailer[1:], "little"):
        raise ValueError("a block is compressed, or differs from its checksum")
    stream, key = io.BytesIO(block), b""
    while stream.tell() < size - 4 * (int.from_bytes(block[-4:], "little") + 1):
        shared, own, length = (_varint(stream) for _ in range(3))
        key = key[:shared] + stream.read(own)
        yield key, stream.read(length)


class Checkpoint:
    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    @cached_property
    def _entries(self) -> dict[bytes, bytes]:
        table = read_part(path := Path(f"{self._prefix}.index"))
        try:
            if not table.endswith(_MAGIC):
                raise ValueError("its end is missing")
            footer = io.BytesIO(table[-_FOOTER_BYTES:])
            # The first handle is that of an index which TensorFlow leaves empty.
            _varint(footer), _varint(footer)
            handles = (io.BytesIO(handle) for _, handle in _block(table, footer))
            return {key: value for handle in handles for key, value in _block(table, handle)}
        except (ValueError, IndexError) as error:
            raise FormatError(f"'{path}' is damaged ({error}). Copy or export it again") from None

    def read(self, name: str) -> Array:
        try:
            header = CLASSES["BundleHeader"].FromString(self._entries[b""])
            entry = CLASSES["BundleEntry"].FromString(self._entries[name.encode()])
        except (KeyError, DecodeError):
            raise FormatError(
                f"'{self._prefix}.index' lacks the variable '{name}', so it is from another model"
            ) from None
        if entry.slices or header.endianness:
            kind = "in slices" if entry.slices else "big-endian"
            raise UnsupportedError(f"the variable '{name}' is stored {kind}. Freeze the graph")
        dtype, shape = dtype_of(entry.dtype), [x.size for x in entry.shape.dim]
        path = Path(f"{self._prefix}.data-{entry.shard_id:05}-of-{header.num_shards:05}")
        content = read_part(path, entry.offset, math.prod(shape) * dtype.itemsize)
        if len(content) != entry.size or masked_crc32c(content) != entry.crc32c:
            raise FormatError(
                f"'{path}' is cut short or damaged at the variable '{name}'. Export it again"
            )
        return np.frombuffer(content, dtype).reshape(shape)
