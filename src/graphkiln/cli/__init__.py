"""The `graphkiln` command. It translates and prints, nothing more."""

import functools
import warnings
from collections.abc import Sequence

import typer

from graphkiln.cli import (
    advise_batch,
    bank,
    check,
    compile,
    export,
    inspect,
    profile,
    run,
    targets,
    tune,
)
from graphkiln.cli.display import complain
from graphkiln.errors import GraphkilnError

app = typer.Typer(
    help="Compile neural networks to native code, and run them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("inspect")(inspect.command)
app.command("check")(check.command)
app.command("tune")(tune.command)
app.command("profile")(profile.command)
app.command("advise-batch")(advise_batch.command)
app.command("targets")(targets.command)
app.command("export")(export.command)
app.add_typer(bank.app, name="bank")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 when done, 1 when refused or failed, and 2 on wrong usage."""
    # A command that compiles several times would repeat itself.
    warn_once = functools.cache(functools.partial(complain, "warning"))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            app(arguments, prog_name="graphkiln")
        except (GraphkilnError, OSError, MemoryError) as error:
            complain("error", str(error) or "out of memory")
            raise SystemExit(1) from None
