"""Renames the global symbols of an ELF object, so that several models' code can share a program."""

import struct
from collections.abc import Iterator, Mapping

_SECTIONS = struct.Struct("<40xQ10xHH")  # their offset, size and count
_SECTION = struct.Struct("<4xI16xQQI")  # its type, offset, size and link
_SYMBOL = struct.Struct("<IBBH16x")  # its name, binding and type, visibility and section
_SYMBOL_TABLE = 2
_HIDDEN = 2


def defined_symbols(image: bytes) -> list[str]:
    return [name for _, name, is_defined in _globals(image) if is_defined]


def renamed(image: bytes, names: Mapping[str, str], *, hide: bool) -> bytes:
    """The new names are added to a copy of the string table, at the object's end."""
    _, header = _tables(image)
    _, start, size, _ = _SECTION.unpack_from(image, header)
    result, strings = bytearray(image), bytearray(image[start : start + size])
    for at, name, _ in _globals(image):
        if name in names:
            struct.pack_into("<I", result, at, len(strings))
            strings += names[name].encode() + b"\0"
            if hide:
                result[at + 5] = _HIDDEN
    struct.pack_into("<QQ", result, header + 24, len(result), len(strings))
    return bytes(result + strings)


def _tables(image: bytes) -> tuple[range, int]:
    """The offset of each symbol, and that of the section header of their string table."""
    first, step, count = _SECTIONS.unpack_from(image)
    sections = (_SECTION.unpack_from(image, first + k * step) for k in range(count))
    _, start, size, link = next(x for x in sections if x[0] == _SYMBOL_TABLE)
    return range(start, start + size, _SYMBOL.size), first + link * step


def _globals(image: bytes) -> Iterator[tuple[int, str, bool]]:
    symbols, header = _tables(image)
    strings = _SECTION.unpack_from(image, header)[1]
    for at in symbols:
        name, kind, _, section = _SYMBOL.unpack_from(image, at)
        if kind >> 4:
            start = strings + name
            yield at, image[start : image.index(0, start)].decode(), section != 0
