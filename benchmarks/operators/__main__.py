"""The operator sweep's command line."""

import dataclasses
import json as json_module
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer

from benchmarks.__main__ import SettingsOption, parse_settings
from benchmarks.operators import report
from benchmarks.operators.cases import Case, cases
from benchmarks.operators.race import Failure, Method, race
from benchmarks.results import Machine
from graphkiln.host import usable_cores

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _write_out(case: Case, folder: Path | None) -> None:
    drawn = case.draw()
    print(f"{case.name}  {drawn.description}")
    if folder:
        stem = folder / case.name.replace("/", "_")
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(drawn.model, f"{stem}.onnx")
        np.savez(stem, **drawn.feeds)


@app.command()
def main(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(help="Regular expressions to find in the names, FAMILY/KIND/NUMBER."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    times: Annotated[int, typer.Option(min=1, help="Draw this many times the cases.")] = 1,
    is_open: Annotated[
        bool | None, typer.Option("--open/--fixed", help="For all.", show_default="half of each")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, show_default="the usable cores")] = None,
    cpu_time: Annotated[
        bool, typer.Option(help="For a busy machine: one thread, and the least CPU time.")
    ] = False,
    rounds: Annotated[int | None, typer.Option(min=1, show_default="7; 3 in CPU time")] = None,
    round_seconds: Annotated[float, typer.Option(min=0, help="An engine's turn, at least.")] = 0.02,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds until a case has failed.")] = 300,
    option: SettingsOption = None,
    json: Annotated[Path | None, typer.Option(help="Write every figure here.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Only describe the cases.")] = False,
    save: Annotated[
        Path | None, typer.Option(help="Only write the models and their inputs to this folder.")
    ] = None,
) -> None:
    """Draw small graphs at real sizes, race ONNX Runtime on each, and check the outputs."""
    try:
        chosen = cases(seed, patterns or (), times, is_open)
    except re.error as error:
        raise typer.BadParameter(f"{error.pattern!r} is no regular expression: {error}") from None
    if not chosen:
        raise typer.BadParameter("no case has such a name. --list shows them.")
    if cpu_time and (threads or 1) > 1:
        raise typer.BadParameter("CPU time is measured on one thread", param_hint="--threads")
    if json and not json.parent.is_dir():
        raise typer.BadParameter(f"the folder of '{json}' does not exist")
    if only_list or save:
        for case in chosen:
            _write_out(case, save)
        return
    method = Method(
        threads=1 if cpu_time else threads or usable_cores(),
        cpu_time=cpu_time,
        rounds=rounds or (3 if cpu_time else 7),
        round_seconds=round_seconds,
        timeout=timeout,
        options=parse_settings(option or []),
    )
    machine = Machine.current(("graphkiln", "onnxruntime"))
    print(
        f"{machine.processor}; seed {seed}; threads: {method.threads}; "
        f"{'CPU' if cpu_time else 'wall'} time; ONNX Runtime {machine.versions['onnxruntime']}; "
        f"commit {machine.commit}"
    )
    results = []
    for case in chosen:
        results.append(race(case, method))
        print(report.line(results[-1]), flush=True)
    print(*report.summary(results), sep="\n")
    if json:
        record = {"seed": seed, "method": method, "machine": machine, "cases": results}
        json.write_text(json_module.dumps(record, default=dataclasses.asdict, indent=1))
    raise typer.Exit(int(any(isinstance(x, Failure) for x in results)))


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.operators")
