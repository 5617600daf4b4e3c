"""`graphkiln tune`."""

import time
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from graphkiln import options
from graphkiln.cli import files, flags
from graphkiln.cli.display import countdown_bar, print_json, print_table, say, time_text
from graphkiln.cli.models import ModelRequest, with_model_flags
from graphkiln.errors import OptionError
from graphkiln.measurement.budget import seconds_of

_MOST_ROWS = 25


@with_model_flags
def command(
    request: ModelRequest,
    model: flags.SourceModel,
    job: Annotated[
        Literal["all", "subgraph", "operator"],
        typer.Option(help="The choices across kernels, those within one, or both in that order."),
    ] = "all",
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="How long to take, such as 90s, 5m or 1h.")
    ] = "5m",
    output: Annotated[
        str | None,
        flags.destination("--output", "-o", metavar="M.kiln", help="Save the tuned model."),
    ] = None,
    input_files: Annotated[
        list[str] | None, flags.input_option("Input tensors to time the model on.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster; also auto or local."),
    ] = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
) -> None:
    """Measure the alternatives on this machine, and keep the winners in the banks."""
    start = time.monotonic()
    try:
        seconds = seconds_of(budget)
    except OptionError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None
    request.require_source()
    request.require_safe_outputs(input_files, output)
    given = files.read_inputs(input_files or ())
    resolved = options.resolve("compile", request.settings)
    with countdown_bar() as show:
        from graphkiln.frontends import import_model
        from graphkiln.tuning.tuner import Tuner

        tuner = Tuner(
            resolved,
            job,
            max(seconds - (time.monotonic() - start), 1e-3),
            lambda stage, x, gain: show(stage, x.spent, x.seconds, f"{gain:.2f}x so far"),
            ray,
        )
        imported = import_model(
            model, shapes=request.shapes or None, inputs=request.inputs, outputs=request.outputs
        )
        tuning = tuner.run(imported, request.buckets, given, seed)
    with tuning.model as tuned:
        if output is not None:
            tuned.save(output)
        report = {
            "target": tuned.target,
            "threads": resolved.threads,
            "seed": seed,
            "before": tuning.before,
            "after": tuning.after,
            "cases": [asdict(case) for case in tuning.cases],
            "tried": tuning.tried,
            "failed": tuning.failed,
            "banks": tuning.banks,
            "interrupted": tuner.interrupted,
            "tune_seconds": time.monotonic() - start,
            "path": output,
        }
    (print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    for case in report["cases"]:
        _print_case(case, report["seed"])
    failed = f", of which {report['failed']} failed," if report["failed"] else ""
    say(
        f"Tried {report['tried']} candidate(s){failed} for {report['target']} on "
        f"{report['threads']} thread(s) in {report['tune_seconds']:.0f} s."
    )
    for level, folder in report["banks"].items():
        say(f"The {level} bank is {folder}.")
    if not report["banks"]:
        say("No bank was written, because use_banks is off.")
    elif report["interrupted"]:
        say("Stopped early. The same command goes on from here.")
    if report["path"]:
        say(f"Wrote {report['path']}.")


def _print_case(case: dict[str, Any], seed: int) -> None:
    def figures(before: float, after: float) -> list[str]:
        speedup = f"{before / after:.2f}x" if before and after else ""
        return [time_text(before), time_text(after), speedup]

    def name(row: dict[str, Any]) -> str:
        return " -> ".join(dict.fromkeys(row[x] or "none" for x in ("name_before", "name_after")))

    shown, rest = case["kernels"][:_MOST_ROWS], case["kernels"][_MOST_ROWS:]
    rows = [[name(x), x["count"], *figures(x["before"], x["after"])] for x in shown]
    if rest:
        count, before, after = (sum(x[key] for x in rest) for key in ("count", "before", "after"))
        rows.append(["all others", count, *figures(before, after)])
    rows.append(["whole model", "", *figures(case["before"], case["after"])])
    if case["sizes"]:
        say(f"At {', '.join(f'{name}={size}' for name, size in case['sizes'].items())}:")
    if case["generated"]:
        say(f"Generated from seed {seed}: {', '.join(case['generated'])}.")
    header = ["kernel", "count", "before", "after", "speed-up"]
    print_table(header, rows, numeric=header[1:])
