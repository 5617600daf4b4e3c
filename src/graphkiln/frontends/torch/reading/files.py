"""Tell PyTorch's files apart, without PyTorch and without unpickling anything."""

import zipfile
from pathlib import Path

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.downloads import refuse_failed_download

# A pickled number, with which `torch.save` began its files before they were archives.
_PICKLED_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

EXPORT_ADVICE = (
    "Pass the module to `graphkiln.compile` with example inputs, or write a .pt2 file with "
    "torch.export.save(torch.export.export(module.eval(), example_inputs), 'model.pt2')"
)
WEIGHTS_ADVICE = f"Build the module and call `load_state_dict`. {EXPORT_ADVICE}"
SCRIPT_ADVICE = f"Start from the torch.nn.Module that it was made from. {EXPORT_ADVICE}"

_PROGRAM = "an exported program"
_CHECKPOINT = (
    "a PyTorch checkpoint (a state dict or a pickled module), which holds weights but no graph. "
    f"{WEIGHTS_ADVICE}"
)
# By a member that gives each kind of archive away. TorchScript has a data.pkl too.
_ARCHIVES = {
    "archive_format": _PROGRAM,
    "serialized_exported_program.json": (
        "an exported program in the format of PyTorch 2.7 or earlier, which is pickled. "
        "Export it again with a later PyTorch"
    ),
    "constants.pkl": f"a TorchScript archive. {SCRIPT_ADVICE}",
    "data.pkl": _CHECKPOINT,
}


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _kind(path: Path) -> str | None:
    start = _start(path)
    if _PICKLED_MAGIC in start[:32]:
        return _CHECKPOINT
    if path.suffix.lower() == ".safetensors" and start[8:9] == b"{":
        return f"a safetensors file, which holds weights but no graph. {WEIGHTS_ADVICE}"
    if not start.startswith(b"PK"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.split("/", 1)[-1] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    return next((kind for member, kind in _ARCHIVES.items() if member in members), None)


def recognises(path: Path) -> bool:
    try:
        return path.is_file() and (path.suffix.lower() == ".pt2" or _kind(path) is not None)
    except OSError:
        return False


def require_exported_program(path: Path) -> None:
    try:
        kind = _kind(path)
    except OSError as error:
        raise FormatError(f"'{path}' cannot be read: {error.strerror}") from None
    if kind is None:
        refuse_failed_download(_start(path), f"'{path}'")
        raise FormatError(
            f"'{path}' is cut short, damaged or not an exported PyTorch program. "
            "Download or export it again"
        )
    if kind != _PROGRAM:
        raise UnsupportedError(f"'{path}' is {kind}")
