"""python -m tests.mutations --seeds A:B [--kind K] [--import-only]"""

import argparse
import sys
from collections import Counter

from tests.fuzz.__main__ import seed_range
from tests.fuzz.trial import Finding
from tests.fuzz.worker import Worker
from tests.mutations.frozen import frozen_graphs
from tests.mutations.trials import KINDS, PATIENCE_SECONDS, SOURCE_KINDS, attempt


def outcomes(seeds, import_only=False):
    graphs = frozen_graphs()
    with Worker() as worker:
        for seed in seeds:
            yield seed, worker.call(attempt, seed, graphs, import_only, patience=PATIENCE_SECONDS)


def main():
    parser = argparse.ArgumentParser("python -m tests.mutations", description="Damage files.")
    parser.add_argument("--seeds", type=seed_range, required=True, help="A:B, without B; or A")
    parser.add_argument("--kind", choices=KINDS, help="only the seeds of this kind of file")
    parser.add_argument("--import-only", action="store_true", help="only read source models")
    arguments, tally, findings = parser.parse_args(), Counter(), 0
    kinds = [arguments.kind] if arguments.kind else SOURCE_KINDS if arguments.import_only else KINDS
    seeds = [x for x in arguments.seeds if KINDS[x % len(KINDS)] in kinds]
    for seed, outcome in outcomes(seeds, arguments.import_only):
        if isinstance(outcome, Finding):
            print(f"seed {seed}: {outcome}", flush=True)
            outcome, findings = outcome.kind, findings + 1
        tally[KINDS[seed % len(KINDS)], outcome] += 1
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{kind}: {count} {outcome}", file=sys.stderr)
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
