"""What `advise_batch` returns, and how that follows from the measurements."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.measurement.timing import Ratio
from graphkiln.profiling.batches.sweep import Samples
from graphkiln.profiling.presentation.tables import setting
from graphkiln.profiling.presentation.text import amount, duration, figure, listed, printable, table
from graphkiln.profiling.runs import Figures

NEAR_BEST = 0.05
# A difference counts if it is this many standard errors, and this large. Few rounds can make the
# error look small, so it must also be this unlikely that so many of them agree by chance.
_ERRORS, _MARGIN, _CHANCE = 3, 0.02, 0.005
_BAR_WIDTH = 32


@dataclass(frozen=True)
class Measurement:
    """Latencies are seconds. `throughput` is items a second, with the relative standard `error`."""

    batch: int
    median: float
    p99: float
    throughput: float
    error: float
    memory_bytes: int
    runs: int

    @staticmethod
    def of(batch: int, samples: Samples, memory_bytes: int) -> "Measurement":
        median, p99 = np.quantile(samples.runs, [0.5, 0.99]).tolist()
        error = Ratio.of(samples.rounds, np.ones(1)).error
        return Measurement(
            batch, median, p99, batch / median, error, memory_bytes, len(samples.runs)
        )

    def meets(self, max_latency: float | None) -> bool:
        return max_latency is None or self.p99 <= max_latency


@dataclass(frozen=True)
class PowerOfTwo:
    """`gain` is its throughput over that of its neighbours, less 1."""

    batch: int
    gain: float
    error: float
    beyond_noise: bool


@dataclass(frozen=True)
class Step:
    """From one size to the next, throughput falls by the share `loss`."""

    before: int
    after: int
    loss: float
    explanation: str


@dataclass(frozen=True)
class Advice:
    """`batch` and its `flag` are None if no size meets `max_latency`.

    `sizes` are the other open sizes, and `generated` names the inputs that were made up.
    """

    batch: int | None
    flag: str | None
    recommendation: str
    axis: str
    max_latency: float | None
    target: str
    threads: int
    sizes: Mapping[str, int]
    generated: tuple[str, ...]
    seed: int
    measurements: tuple[Measurement, ...]
    powers_of_two: tuple[PowerOfTwo, ...]
    steps: tuple[Step, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        best = max(x.throughput for x in self.measurements)

        def row(x: Measurement) -> list[str]:
            halves = round(2 * _BAR_WIDTH * x.throughput / best)
            bar = "█" * (halves // 2) + "▌" * (halves % 2)
            if x.batch == self.batch:
                bar += " advised"
            if not x.meets(self.max_latency):
                bar += " too slow"
            speed = [duration(x.median), duration(x.p99), figure(x.throughput), f"{x.error:.1%}"]
            return [str(x.batch), *speed, amount(x.memory_bytes, "B"), str(x.runs), bar]

        header = ("Batch", "Median", "p99", "Items/s", "Error", "Memory", "Runs", "Throughput")
        return "\n\n".join(
            [
                setting(self.target, self.threads, self.sizes, self.generated, self.seed),
                table(header, map(row, self.measurements), ["Throughput"]),
                "\n".join(map(printable, findings(self))),
                printable(self.recommendation),
            ]
        )


def findings(advice: Advice) -> list[str]:
    steps = (
        f"From {x.before} to {x.after}, throughput falls by {x.loss:.0%}. {x.explanation}"
        for x in advice.steps
    )
    return [_verdict(advice.powers_of_two), *steps, *advice.notes]


def recommend(measurements: Sequence[Measurement], max_latency: float | None) -> Measurement | None:
    allowed = [x for x in measurements if x.meets(max_latency)]
    best = max((x.throughput for x in allowed), default=0)
    return next((x for x in allowed if x.throughput >= (1 - NEAR_BEST) * best), None)


def _compare(new: Figures, old: Figures) -> tuple[Ratio, bool]:
    """Round by round. Also says whether they differ beyond the noise."""
    ratio, rounds = Ratio.of(new, old), len(new)
    against = int((np.sign(new - old) != np.sign(ratio.log)).sum())
    chance = 2 * sum(math.comb(rounds, k) for k in range(against + 1)) / 2**rounds
    return ratio, chance < _CHANCE and abs(ratio.log) > max(_ERRORS * ratio.error, _MARGIN)


def powers_of_two(samples: Mapping[int, Samples]) -> tuple[PowerOfTwo, ...]:
    """Each against the mean latency of its neighbours, which a straight line would give it."""
    found = []
    for size in (x for x in samples if x > 2 and x & (x - 1) == 0 and {x - 1, x + 1} <= {*samples}):
        line = (samples[size - 1].rounds + samples[size + 1].rounds) / 2
        ratio, is_real = _compare(line, samples[size].rounds)
        found.append(PowerOfTwo(size, math.expm1(ratio.log), ratio.error, is_real))
    return tuple(found)


def falls(samples: Mapping[int, Samples]) -> list[tuple[int, int, float]]:
    """The neighbouring sizes between which throughput falls, with the loss, largest first."""
    found = []
    for before, after in itertools.pairwise(samples):
        ratio, is_real = _compare(after / samples[after].rounds, before / samples[before].rounds)
        if ratio.log < 0 and is_real:
            found.append((before, after, -math.expm1(ratio.log)))
    return sorted(found, key=lambda step: -step[2])


def _verdict(powers: Sequence[PowerOfTwo]) -> str:
    if not powers:
        return "Powers of two were not judged: none from 4 up was measured with both neighbours."
    real = [x for x in powers if x.beyond_noise]
    if not real:
        noise = max(_ERRORS * float(np.median([x.error for x in powers])), _MARGIN)
        return f"Powers of two were no faster than their neighbours, within a noise of {noise:.0%}."
    kinds = {
        "faster": [f"{x.batch} (by {x.gain:.0%})" for x in real if x.gain > 0],
        "slower": [f"{x.batch} (by {-x.gain:.0%})" for x in real if x.gain < 0],
        "within the noise": [str(x.batch) for x in powers if not x.beyond_noise],
    }
    parts = (f"{kind} at {listed(sizes)}" for kind, sizes in kinds.items() if sizes)
    return f"Powers of two, against their neighbours, were {'; '.join(parts)}."
