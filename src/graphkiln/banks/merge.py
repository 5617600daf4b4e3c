"""The banks that `graphkiln bank` is given by name, and merging them."""

import os
from collections.abc import Sequence
from pathlib import Path

from graphkiln.banks.built_in import BUILT_IN
from graphkiln.banks.folder import Bank, best_of, named_folder
from graphkiln.errors import FormatError, InputError


def existing(folder: Path) -> Bank:
    """A bank that the user named in order to read it. "built-in" names the built-in one."""
    bank = _named(folder)
    by_name = str(folder) == BUILT_IN.name and not bank.folder.exists()
    if by_name or os.path.realpath(bank.folder) == os.path.realpath(BUILT_IN.folder):
        return BUILT_IN
    if not bank.folder.is_dir():
        cause = "is a file" if bank.folder.exists() else "does not exist"
        raise FormatError(f"'{folder}' {cause}. A bank is a folder, with one for each processor.")
    if flaw := bank.near_miss():
        raise FormatError(f"'{folder}' {flaw}")
    return bank


def merge(sources: Sequence[Path], destination: Path) -> tuple[int, int]:
    """Returns how many distinct records the sources have, and how many of those were written."""
    banks, merged = [existing(folder) for folder in sources], _named(destination)
    merged.require_writable()
    _require_apart(banks, merged)
    records = best_of(record for bank in banks for record in bank.records().values())
    return len(records), merged.store(records.values(), only_if_better=True)


def _require_apart(sources: Sequence[Bank], merged: Bank) -> None:
    """A hard link does no harm, since a record is replaced and never written in place."""
    written = merged.real_paths()
    for source in sources:
        if shared := written & source.real_paths():
            raise InputError(
                f"cannot merge into '{merged.folder}': that would overwrite '{min(shared)}', "
                f"which is an input. Leave '{source.folder}' out of the sources; a bank keeps "
                "its records when others are merged into it."
            )


def _named(folder: Path) -> Bank:
    return Bank.at(named_folder(folder))
