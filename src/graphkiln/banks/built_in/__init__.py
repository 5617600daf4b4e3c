"""The bank that ships with graphkiln: beside this module, a `PROCESSOR.jsonl` for each processor
that has been tuned for, with a record on each line. `python -m benchmarks.banks` writes one.
"""

from collections.abc import Iterable
from pathlib import Path

from graphkiln.banks.folder import Bank, best_of
from graphkiln.banks.records import Record, Subject, UnreadableError, parse_record
from graphkiln.errors import FormatError


class BuiltInBank(Bank):
    def records(self, target: str | None = None) -> dict[Subject, Record]:
        paths = [path for path in self.files() if target in (None, path.stem)]
        return best_of(record for path in paths for record in _read(path))

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.jsonl"))


def _read(path: Path) -> Iterable[Record]:
    try:
        return [parse_record(line, path.stem) for line in path.read_bytes().splitlines()]
    except (UnreadableError, OSError):
        raise FormatError(
            f"the built-in bank file '{path}' cannot be read. Install graphkiln again, or turn "
            "use_banks off."
        ) from None


BUILT_IN = BuiltInBank(Path(__file__).parent, "built-in")
