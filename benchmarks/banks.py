"""Write the built-in bank's file for this processor, by tuning the shapes of `layers.py`."""

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import graphkiln
from benchmarks.layers import Block, block_groups, model_of
from graphkiln import compiler, options, targets
from graphkiln.banks import lookup
from graphkiln.banks.built_in import BUILT_IN, BuiltInBank
from graphkiln.banks.records import Record
from graphkiln.frontends import import_model
from graphkiln.measurement.budget import Budget, seconds_of


def tune_blocks(blocks: Sequence[Block], seconds: float, threads: int | None) -> list[Record]:
    """Tune from the estimates alone, and return the records that beat them.

    Where the estimate's choice stood, a record would only overrule it for other thread counts.
    """
    model, target = model_of(blocks), targets.resolve("native")
    with (
        tempfile.TemporaryDirectory() as folder,
        # Neither the user's banks nor the present built-in one may answer.
        mock.patch.dict(os.environ, {options.BANK_VARIABLE: folder, "XDG_DATA_HOME": os.devnull}),
        mock.patch.object(lookup, "BUILT_IN", BuiltInBank(Path(folder), BUILT_IN.name)),
    ):
        tuning = graphkiln.tune(model, job="operator", budget=seconds, threads=threads)
        tuning.model.close()
        resolved = options.resolve("compile", options.parse(None, {"threads": threads}))
        banks = lookup.BankAdviser(lookup.search_order(resolved), target.name, resolved.threads)
    _, decided = compiler.build(import_model(model), {}, resolved, {target: [banks]})
    found = ((x, banks.find(x)) for decisions in decided for x in decisions.applied)
    wins = [hit[1] for question, hit in found if hit and hit[1].choice != question.candidates[0]]
    print(
        f"{tuning.before * 1e3:.2f} ms to {tuning.after * 1e3:.2f} ms, "
        f"{tuning.tried} candidates tried, {len(wins)} won",
        flush=True,
    )
    return wins


def main() -> None:
    groups = block_groups()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="30m", help="in all (default: %(default)s)")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--output", type=Path, default=BUILT_IN.folder, help="a folder")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    budget, records = Budget(seconds_of(arguments.budget)), {}
    blocks_left = sum(len(groups[name]) for name in arguments.groups)
    for name in arguments.groups:
        print(f"{name}: ", end="", flush=True)
        seconds = max(budget.left * len(groups[name]) / blocks_left, 1)
        records |= {x.subject: x for x in tune_blocks(groups[name], seconds, arguments.threads)}
        blocks_left -= len(groups[name])
    path = arguments.output / f"{targets.resolve('native').name}.jsonl"
    path.write_text("".join(f"{json.dumps(records[x].to_json())}\n" for x in sorted(records)))
    print(f"Wrote {len(records)} records to {path} in {budget.spent:.0f} s.")


if __name__ == "__main__":
    main()
