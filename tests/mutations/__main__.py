"""python -m tests.mutations --seeds A:B [--kind K]"""

import argparse
import sys
from collections import Counter

from tests.fuzz.__main__ import seed_range
from tests.fuzz.trial import Finding
from tests.fuzz.worker import Worker
from tests.mutations.frozen import frozen_graphs
from tests.mutations.trials import KINDS, PATIENCE_SECONDS, attempt


def outcomes(seeds):
    graphs = frozen_graphs()
    with Worker() as worker:
        for seed in seeds:
            yield seed, worker.call(attempt, seed, graphs, patience=PATIENCE_SECONDS)


def main():
    parser = argparse.ArgumentParser("python -m tests.mutations", description="Damage files.")
    parser.add_argument("--seeds", type=seed_range, required=True, help="A:B, without B; or A")
    parser.add_argument("--kind", choices=KINDS, help="only the seeds of this kind of file")
    arguments, tally, findings = parser.parse_args(), Counter(), 0
    seeds = [x for x in arguments.seeds if arguments.kind in (None, KINDS[x % len(KINDS)])]
    for seed, outcome in outcomes(seeds):
        if isinstance(outcome, Finding):
            print(f"seed {seed}: {outcome}", flush=True)
            outcome, findings = outcome.kind, findings + 1
        tally[KINDS[seed % len(KINDS)], outcome] += 1
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{kind}: {count} {outcome}", file=sys.stderr)
    return int(findings > 0)


if __name__ == "__main__":
    sys.exit(main())
