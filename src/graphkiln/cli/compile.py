"""`graphkiln compile`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli import flags
from graphkiln.cli.display import bytes_text, print_json, say
from graphkiln.cli.inspect import print_signature
from graphkiln.cli.models import ModelRequest


@flags.with_option_flags
def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A source model.", readable=False)],
    output: Annotated[
        str, flags.destination("--output", "-o", metavar="M.kiln", help="The file to write.")
    ],
    shape: flags.Shapes = None,
    bucket: flags.Buckets = None,
    inputs: flags.Inputs = None,
    outputs: flags.Outputs = None,
    as_json: flags.Json = False,
    **option_flags: Any,
) -> None:
    """Compile a model to a .kiln file."""
    request = ModelRequest.from_flags(model, shape, bucket, inputs, outputs, option_flags)
    request.require_safe_outputs(None, output)
    start = time.perf_counter()
    with request.compile() as compiled:
        compiled.save(output)
        summary = compiled.summary()
    seconds = time.perf_counter() - start

    if as_json:
        print_json({"path": output, "compile_seconds": seconds, **summary})
        return
    print_signature(summary)
    say(
        f"Wrote {output} ({bytes_text(summary['file_bytes'])}) "
        f"for {', '.join(summary['targets'])} in {seconds:.1f} s."
    )
