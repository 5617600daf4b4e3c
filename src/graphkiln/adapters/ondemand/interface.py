"""What a source model declares about itself, in a form that the cache can hold."""

import json
from dataclasses import asdict, dataclass, field

from graphkiln.runtime import Model

Axes = tuple[int | str | None, ...]


@dataclass(frozen=True)
class Declared:
    """An input or output. `dtype` is NumPy's name. None is what the file does not say."""

    name: str
    dtype: str | None
    shape: Axes | None


@dataclass(frozen=True)
class ModelMetadata:
    """The model's description of itself, under the names that ONNX Runtime gives the parts."""

    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0


@dataclass(frozen=True)
class Interface:
    """`optional` are the inputs that have an initializer as their default."""

    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    about: ModelMetadata
    optional: tuple[Declared, ...] = ()
    external_files: list[str] = field(default_factory=list)

    @staticmethod
    def of_compiled(model: Model) -> "Interface":
        inputs, outputs = (
            tuple(Declared(x.name, x.dtype.name, x.shape) for x in specs)
            for specs in (model.inputs, model.outputs)
        )
        return Interface(inputs, outputs, ModelMetadata(model.metadata))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(content: bytes) -> "Interface":
        data = json.loads(content)
        inputs, outputs, optional = (
            tuple(
                Declared(x["name"], x["dtype"], None if x["shape"] is None else tuple(x["shape"]))
                for x in data[role]
            )
            for role in ("inputs", "outputs", "optional")
        )
        about = ModelMetadata(**data["about"])
        return Interface(inputs, outputs, about, optional, data["external_files"])
