"""Read a .pt2 file without running code from it.

`torch.export.load` unpickles without restriction, loads shared libraries, passes sizes to `eval`
and imports the modules that a signature names. This calls its parts, once none of that can happen.
"""

import ast
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants

from graphkiln.errors import FormatError, GraphkilnError, UnsupportedError
from graphkiln.frontends.torch.pytrees import keys_of

_TERMS = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.Tuple)
_ARITHMETIC = (ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator, ast.Compare, ast.cmpop)
_TAKE_TEXT = ("Symbol", "Float")


def load(path: Path) -> Any:
    try:
        with PT2ArchiveReader(str(path)) as reader:
            return _read(reader)
    except GraphkilnError as error:
        error.args = (f"'{path}' {error}",)
        raise
    # PyTorch reports a damaged archive through any exception.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FormatError(
            f"'{path}' is damaged, or from a version that PyTorch {torch.__version__} cannot read "
            f"({type(error).__name__}: {reason}). Download or export it again"
        ) from error


def _read(reader: Any) -> Any:
    members = reader.get_file_names()
    folder = constants.MODELS_DIR
    names = [Path(x).stem for x in members if x.startswith(folder) and x.endswith(".json")]
    if "model" not in names and len(names) != 1:
        compiled = any(x.startswith(constants.AOTINDUCTOR_DIR) for x in members)
        held = "code that AOTInductor compiled" if compiled else f"{len(names)} programs"
        raise UnsupportedError(f"holds {held}. Save one program with `torch.export.save`")
    name = "model" if "model" in names else names[0]
    _refuse_pickles(reader, members, name)
    document = json.loads(reader.read_bytes(constants.MODELS_FILENAME_FORMAT.format(name)))
    _refuse_code(document)
    graph = document["graph_module"]
    fields = graph.get("treespec_namedtuple_fields", {})
    for signature in filter(None, (x.get("signature") for x in graph["module_call_graph"])):
        for side in ("in_spec", "out_spec"):
            protocol, spec = json.loads(signature[side])
            signature[side] = json.dumps([protocol, _builtin_containers(spec, fields)])
    return serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, document),
        _package._load_state_dict(reader, name),
        _package._load_constants(reader, name),
    )


def _refuse_pickles(reader: Any, members: list[str], name: str) -> None:
    def refusal(what: str) -> UnsupportedError:
        return UnsupportedError(
            f"holds {what} as a pickle of Python objects, and unpickling it could run any code. "
            "If you trust the file, pass `torch.export.load(path)` in its place"
        )

    for pattern in (
        constants.WEIGHTS_CONFIG_FILENAME_FORMAT,
        constants.CONSTANTS_CONFIG_FILENAME_FORMAT,
    ):
        if (member := pattern.format(name)) in members:
            for key, payload in json.loads(reader.read_bytes(member))["config"].items():
                objects = constants.CUSTOM_OBJ_FILENAME_PREFIX, constants.OPAQUE_OBJ_FILENAME_PREFIX
                if payload["use_pickle"] or payload["path_name"].startswith(objects):
                    raise refusal(repr(key))
    for member in (x for x in members if x.endswith(".pt")):
        try:
            if content := reader.read_bytes(member):
                torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        # PyTorch would answer any failure by trying again without restriction.
        except Exception:
            raise refusal(repr(member)) from None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects(inner)


def _refuse_code(document: dict[str, Any]) -> None:
    unknown = set()
    for entry in _objects(document["graph_module"]["graph"]):
        if "expr_str" in entry and not _is_formula(entry["expr_str"]):
            raise FormatError(f"has code in place of a size: {entry['expr_str']!r:.80}")
        match entry.get("target", "").split(".") if "inputs" in entry else ():
            case ["torch", "ops", space, name, _] if not hasattr(getattr(torch.ops, space), name):
                unknown.add(f"{space}.{name}")
    if unknown:
        raise UnsupportedError(
            f"uses operators that are no part of PyTorch: {', '.join(sorted(unknown))}. "
            "Import the package that defines them first, or export the model without them"
        )


def _is_formula(text: str) -> bool:
    """Whether SymPy would only build an expression. Its functions evaluate strings, too."""
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    calls = [x for x in nodes if isinstance(x, ast.Call)]
    if not all(isinstance(x.func, ast.Name) and x.func.id[0].isupper() for x in calls):
        return False
    labels = {x.args[0] for x in calls if x.args and ast.unparse(x.func) in _TAKE_TEXT}
    strings = {x for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str | bytes)}
    plain = all(set(ast.unparse(x)[1:-1]).isdisjoint("()[]'\"\\") for x in strings)
    return plain and strings <= labels and all(isinstance(x, _TERMS + _ARITHMETIC) for x in nodes)


def _builtin_containers(spec: dict[str, Any], namedtuples: dict[str, Any]) -> dict[str, Any]:
    """A structure with the same keys, which needs none of the classes that it was made of."""
    if spec["type"] is None:
        return spec
    children = [_builtin_containers(x, namedtuples) for x in spec["children_spec"]]
    context = spec["context"]
    if spec["type"] == "collections.namedtuple":
        context = namedtuples.get(context, {}).get("field_names")
    elif isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    keys = keys_of(context, len(children))
    kind = "builtins.tuple" if keys is None else "builtins.dict"
    return {"type": kind, "context": json.dumps(keys), "children_spec": children}
