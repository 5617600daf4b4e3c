"""What the sweep prints. A ratio is graphkiln's speed over ONNX Runtime's."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.operators.race import Failure, Outcome
from benchmarks.report import milliseconds


def line(result: Outcome | Failure) -> str:
    if isinstance(result, Failure):
        return f"failed  {result.name}  {result.description}: {result.reason}"
    times = f"{milliseconds(result.seconds)} ms against {milliseconds(result.peer_seconds)}"
    return f"{_ratio(result.ratio):>6}  {result.name}  {result.description}: {times}"


def summary(results: Sequence[Outcome | Failure]) -> Iterator[str]:
    """The losers, the failures, each family's figures, and last those of the whole sweep."""
    timed = sorted((x for x in results if isinstance(x, Outcome)), key=lambda x: x.ratio)
    if losers := [x for x in timed if x.ratio < 1]:
        yield "\nSlower than ONNX Runtime, each with its slowest kernel:"
        yield from (f"{line(x)}, {x.share:.0%} in {x.kernel}" for x in losers)
    if failures := [x for x in results if isinstance(x, Failure)]:
        yield f"\n{len(failures)} of {len(results)} failed, and are not in the figures:"
        yield from map(line, failures)
    families = defaultdict(list)
    for outcome in timed:
        families[outcome.name.partition("/")[0]].append(outcome.ratio)
    if len(families) > 1:
        yield ""
        yield from (f"{name:<12} {_figures(families[name])}" for name in sorted(families))
    if timed:
        yield f"\n{'all':<12} {_figures([x.ratio for x in timed])}"


def _figures(ratios: Sequence[float]) -> str:
    slower = sum(ratio < 1 for ratio in ratios)
    return (
        f"worst {_ratio(min(ratios))}, {slower} of {len(ratios)} ({slower / len(ratios):.0%}) "
        f"under 1.0x, geometric mean {_ratio(statistics.geometric_mean(ratios))}"
    )


def _ratio(value: float) -> str:
    return f"{value:.2f}x" if value >= 0.1 else f"{value:.3f}x"
