"""What `dump_dir` gets: the graph after each pass, and the generated source."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphkiln.errors import OptionError
from graphkiln.ir.graph import Graph
from graphkiln.ir.printer import format_graph


@dataclass(frozen=True)
class Dumps:
    folder: Path | None

    def write_all(self, subfolder: str, files: Mapping[str, str]) -> None:
        if self.folder is None:
            return
        try:
            (self.folder / subfolder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                path = self.folder / subfolder / name
                path.write_text(text, encoding="utf-8", errors="backslashreplace")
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
