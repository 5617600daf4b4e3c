"""ONNX's text encodings, and the files that are mistaken for a model."""

import json
import re
from collections.abc import Callable

from google.protobuf import json_format, text_format  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, parser

from graphkiln.errors import FormatError
from graphkiln.runtime.format.container import MAGIC

HEAD_BYTES = 2**16

_FIELDS = "|".join(x.name for x in ModelProto.DESCRIPTOR.fields)
_BLANK = r"(?:\s|#[^\n]*\n)*+"
_PROTOBUF_TEXT = re.compile(rf"{_BLANK}({_FIELDS})\s*[:{{<]")

# Each with its name, how it starts, and its parser. `onnx.save` writes all three.
_TEXTS: tuple[tuple[str, re.Pattern[str], Callable[[str], ModelProto]], ...] = (
    ("JSON", re.compile(r"\s*\{"), lambda x: json_format.Parse(x, ModelProto())),
    ("protobuf text", _PROTOBUF_TEXT, lambda x: text_format.Parse(x, ModelProto())),
    ("ONNX text", re.compile(rf"{_BLANK}<{_BLANK}({_FIELDS})\s*:"), parser.parse_model),
)
# The parser of ONNX text is in C++, whose errors over numbers arrive as Python's own.
_SYNTAX_ERRORS = (
    json_format.ParseError,
    text_format.ParseError,
    parser.ParseError,
    ValueError,
    IndexError,
    RuntimeError,
)

_UNPACK = "Unpack it, and give the model in it"
_EXPORT = "which graphkiln cannot read. Export the model to ONNX"
# By the bytes at an offset.
_SIGNATURES = {
    (0, MAGIC): "already compiled, and not an ONNX model. Name it .kiln, and open it with `load`",
    (4, b"ORTM"): "in ONNX Runtime's own .ort format. Give the .onnx file that it was made from",
    (0, b"\x1f\x8b"): "compressed with gzip. Unpack it with `gunzip`",
    (0, b"BZh"): "compressed with bzip2. Unpack it with `bunzip2`",
    (0, b"\xfd7zXZ"): "compressed with xz. Unpack it with `unxz`",
    (0, b"\x28\xb5\x2f\xfd"): "compressed with Zstandard. Unpack it with `unzstd`",
    (0, b"PK\x03\x04"): f"a zip archive. {_UNPACK}",
    (0, b"7z\xbc\xaf"): f"a 7-Zip archive. {_UNPACK}",
    (257, b"ustar"): f"a tar archive. {_UNPACK}",
    (0, b"GGUF"): f"a GGUF file, {_EXPORT}",
    (0, b"\x93NUMPY"): "a NumPy array. Give the path of a model",
}


def other_format(content: bytes) -> str | None:
    """Completes "it is ...", with the way out."""
    return next((x for (at, mark), x in _SIGNATURES.items() if content.startswith(mark, at)), None)


def is_protobuf_text(start: bytes) -> bool:
    return bool(_PROTOBUF_TEXT.match(_head(start)))


def parse_text(content: bytes, name: str) -> ModelProto | None:
    """None if it is not text. The encoding is found from the content, not the suffix."""
    head = _head(content)
    for encoding, start, parse in _TEXTS:
        if start.match(head):
            try:
                return parse(content.decode(json.detect_encoding(content)))
            except _SYNTAX_ERRORS as error:
                cause = " ".join(str(error).split())
                raise FormatError(
                    f"{name} is {encoding}, but not a whole ONNX model: {cause:.200}"
                ) from None
    if "".join(head.split()).isprintable() and "\ufffd" not in head[:-1]:
        raise FormatError(
            f"{name} is text, but not an ONNX model in JSON, protobuf text or ONNX text: "
            f"it begins {head[:40]!r}. Give a file that `onnx.save` wrote"
        )
    return None


def _head(content: bytes) -> str:
    return content[:HEAD_BYTES].decode(json.detect_encoding(content), "replace")
