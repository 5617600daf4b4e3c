"""Tune the suite into the built-in banks: `python -m benchmarks.banks [CASE...]`."""

import argparse
import os

import graphkiln
from benchmarks.suite import SUITE, prepare
from graphkiln.banks.lookup import BUILT_IN
from graphkiln.options import BANK_VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=SUITE, metavar="CASE")
    parser.add_argument("--budget", default="5m", help="for each case")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", default=BUILT_IN.folder, help="the folder of both banks")
    arguments = parser.parse_args()
    # The subgraph lookup would otherwise go on to the records in the user's default folder.
    os.environ.update({BANK_VARIABLE: str(arguments.output), "XDG_DATA_HOME": os.devnull})
    for name in arguments.cases:
        workload = prepare(name)
        tuning = graphkiln.tune(
            workload.path,
            shapes=workload.shapes,
            feeds=workload.feeds,
            budget=arguments.budget,
            threads=arguments.threads,
        )
        tuning.model.close()
        print(
            f"{name}: {tuning.before * 1e3:.2f} ms to {tuning.after * 1e3:.2f} ms "
            f"({tuning.before / tuning.after:.3f}x), {tuning.tried} candidates",
            flush=True,
        )


if __name__ == "__main__":
    main()
