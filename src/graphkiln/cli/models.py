"""From the MODEL argument and the flags beside it to a model."""

from dataclasses import dataclass
from pathlib import Path

from graphkiln import api, options
from graphkiln.cli import flags
from graphkiln.cli.display import progress_bar
from graphkiln.errors import FormatError, InputError
from graphkiln.runtime import Model
from graphkiln.runtime.container import MAGIC


@dataclass(frozen=True)
class ModelRequest:
    path: Path
    shapes: dict[str, tuple[int | str, ...]]
    buckets: dict[str, list[int]]
    inputs: list[str] | None
    outputs: list[str] | None
    settings: options.Settings

    @staticmethod
    def from_flags(
        path: Path,
        shapes: list[str] | None,
        buckets: list[str] | None,
        inputs: str | None,
        outputs: str | None,
        option_flags: options.Settings,
    ) -> "ModelRequest":
        return ModelRequest(
            path,
            flags.parse_shapes(shapes),
            flags.parse_buckets(buckets),
            flags.parse_names(inputs),
            flags.parse_names(outputs),
            flags.parse_settings(option_flags),
        )

    @property
    def is_compiled(self) -> bool:
        """By its name, so that a damaged file is blamed as what it should be, or its content."""
        if self.path.suffix == ".kiln" or not self.path.is_file():
            return self.path.suffix == ".kiln"
        with self.path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC

    def require_source(self) -> None:
        if self.is_compiled:
            raise FormatError(
                f"'{self.path}' is already compiled. Give the model that it was built from."
            )

    def compile(self) -> Model:
        self.require_source()
        resolved = options.resolve("compile", self.settings)
        with progress_bar() as progress:
            from graphkiln.compiler import compile_model

            return compile_model(
                self.path,
                shapes=self.shapes or None,
                buckets=self.buckets or None,
                inputs=self.inputs,
                outputs=self.outputs,
                options=resolved,
                progress=progress,
            )

    def load_or_compile(self) -> Model:
        if not self.is_compiled:
            return self.compile()
        if self.buckets or self.inputs or self.outputs:
            raise InputError(
                f"'{self.path}' is already compiled, so --bucket, --inputs and --outputs cannot "
                "change it. Tensors are read with --input and written with --output."
            )
        return api.load(self.path, options=self.settings)
