"""The families benchmark's command line."""

import dataclasses
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from benchmarks.__main__ import SettingsOption, WarmCacheOption, chosen, parse_settings
from benchmarks.families import report
from benchmarks.families.cases import CASES
from benchmarks.families.export import exported
from benchmarks.families.measure import ENGINES, FORMS, Outcome, in_child, measure
from benchmarks.report import print_sheet, provenance
from benchmarks.results import Machine, Results, Setup
from graphkiln.host import usable_cores

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_GROUPS = {
    group: [name for name, case in CASES.items() if group in ("all", case.family, case.exporter)]
    for group in ("all", *(x for case in CASES.values() for x in (case.family, case.exporter)))
}


@app.command()
def main(
    cases: Annotated[str, typer.Option(help=f"Some of {', '.join([*_GROUPS, *CASES])}.")] = "all",
    forms: Annotated[
        str, typer.Option(help="With fixed sizes, open ones, or both.")
    ] = "fixed,open",
    threads: Annotated[int | None, typer.Option(min=1, show_default="the usable cores")] = None,
    cpu_time: Annotated[
        bool, typer.Option(help="For a busy machine: one thread, and a round's least CPU time.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, help="More give tighter intervals.")] = 7,
    round_seconds: Annotated[float, typer.Option(min=0, help="An engine's turn, at least.")] = 0.1,
    option: SettingsOption = None,
    warm_cache: WarmCacheOption = False,
    export_only: Annotated[bool, typer.Option(help="Only export, and print the paths.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write every figure here.")] = None,
) -> None:
    """Race ONNX Runtime on whole networks with seeded weights, and check the outputs."""
    names, wanted = chosen(cases, CASES, **_GROUPS), chosen(forms, FORMS)
    if cpu_time and threads not in (None, 1):
        raise typer.BadParameter("--cpu-time measures one thread", param_hint="--threads")
    if json and not json.parent.is_dir():
        raise typer.BadParameter(f"the folder of '{json}' does not exist")
    threads = 1 if cpu_time else threads or usable_cores()
    options = parse_settings(option or [])
    setup = Setup(ENGINES, threads, 1, rounds, round_seconds, False, warm_cache, options)
    log = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    outcomes = [Outcome(name) for name in names]
    for index, outcome in enumerate(outcomes, 1):
        with outcome.surviving(*wanted):
            files = in_child(exported, outcome.name)
            files = {form: files[form] for form in wanted}
            if export_only:
                print(*files.values())
                continue
            measure(outcome, files, CASES[outcome.name].feeds(), setup, cpu_time=cpu_time)
        log.print(f"{index}/{len(outcomes)}", *report.row(outcome), style="dim")

    if not export_only:
        machine = Machine.current(ENGINES)
        console = Console(markup=False, highlight=False)
        if not console.is_terminal:
            console.width = 140
        for sheet in report.sheets(outcomes):
            print_sheet(sheet, console)
        clock = ["Times are CPU times."] if cpu_time else []
        console.print(provenance(Results(setup, machine, ())), *clock, style="dim")
        if json:
            found = {"setup": setup, "cpu_time": cpu_time, "machine": machine, "cases": outcomes}
            json.write_text(dumps(found, default=dataclasses.asdict, indent=2) + "\n")
    for outcome in outcomes:
        for form, failure in outcome.failures.items():
            log.print(f"error: {outcome.name}, {form}: {failure}", style="red")
    raise typer.Exit(1 if any(outcome.failures for outcome in outcomes) else 0)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.families")
