"""Writes the suite's generated code for several targets, without compiling it.

A refactoring should leave it as it was. Run this before and after, and compare the two folders:

    python -m tools.dump_generated_code FOLDER [CASE...]
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import graphkiln
from benchmarks.suite import SUITE, prepare
from graphkiln.passes.dumps import Dumps

TARGETS = ("x86-64-v3", "x86-64-v4", "aarch64", "cuda:sm_90")


class _WrittenError(Exception):
    """Ends a compilation once its source has been written."""


def dump(case: str, target: str, folder: Path) -> None:
    workload, write_all = prepare(case), Dumps.write_all

    def write_source(dumps: Dumps, subfolder: str, files: dict[str, str]) -> None:
        if subfolder == target:
            write_all(dumps, subfolder, files)
            raise _WrittenError

    with mock.patch.object(Dumps, "write_all", write_source), contextlib.suppress(_WrittenError):
        graphkiln.compile(
            workload.path,
            shapes=workload.shapes,
            target=target,
            threads=2,
            use_banks=False,
            dump_dir=folder / case,
        )


if __name__ == "__main__":
    for name in sys.argv[2:] or SUITE:
        for each in TARGETS:
            dump(name, each, Path(sys.argv[1]))
