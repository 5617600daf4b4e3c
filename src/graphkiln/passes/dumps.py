"""What `dump_dir` gets: the graph after each pass, and the generated source."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphkiln.errors import OptionError
from graphkiln.ir.graph import Graph
from graphkiln.ir.printer import format_graph
from graphkiln.runtime.atomic import AnyPath, identity, write_atomically

_PATTERNS = ("[0-9][0-9]-*.txt", "bucket-*/[0-9][0-9]-*.txt", "*/*.c", "*/*.py")


@dataclass(frozen=True)
class Dumps:
    """`kept` are files that a dump may not take the place of, such as the model's own."""

    folder: Path | None
    kept: Sequence[AnyPath] = ()

    def __post_init__(self) -> None:
        if self.folder is not None:
            require_room(self.folder, self.kept)

    def write_all(self, subfolder: str, files: Mapping[str, str]) -> None:
        if self.folder is None:
            return
        try:
            (self.folder / subfolder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                content = text.encode(errors="backslashreplace")
                write_atomically(self.folder / subfolder / name, content, durable=False)
        except OSError as error:
            raise OptionError(
                f"cannot write to dump_dir {self.folder}: {error.strerror}."
            ) from None

    def of_passes(self, bucket: int, imported: Graph) -> Callable[[str, Graph], None]:
        """Write a graph as it was imported. The result writes it again after a pass."""
        numbers = itertools.count()

        def dump(name: str, graph: Graph) -> None:
            if self.folder is not None:
                files = {f"{next(numbers):02}-{name.replace(' ', '-')}.txt": format_graph(graph)}
                self.write_all(f"bucket-{bucket}" if bucket else "", files)

        dump("imported", imported)
        return dump


def require_room(dump_dir: Path, kept: Sequence[AnyPath]) -> None:
    """Refuse a folder in which a dump could take the place of one of these files."""
    folder = Path(os.path.realpath(dump_dir))
    earlier = {identity(x) for pattern in _PATTERNS for x in folder.glob(pattern)} - {None}
    for name in kept:
        path = Path(os.path.realpath(name))
        is_named_so = any(path.match(x) and path.parents[x.count("/")] == folder for x in _PATTERNS)
        is_in_the_way = folder.is_relative_to(path) and not path.is_dir()
        if is_named_so or is_in_the_way or identity(path) in earlier:
            raise OptionError(
                f"dump_dir '{dump_dir}' would overwrite '{name}'. Choose another folder."
            )
