"""What the parts measured, and whether that meets the targets."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

COMPILED = "reduce-overhead"
# By batch size: the least geometric mean of that peer's time over graphkiln's.
TARGETS = {1: 1.1, 32: 0.9}
_FLOAT32_ERROR = 1e-4


@dataclass(frozen=True)
class Result:
    """An error is the largest, over the largest element of PyTorch's float32 output."""

    case: str
    batch: int
    errors: dict[str, float]
    is_clean: bool | None
    seconds: dict[str, float]

    def faults(self) -> Iterator[str]:
        if not self.errors["float32"] <= _FLOAT32_ERROR:
            yield "the float32 error is too large"
        if not self.errors["float16"] <= 2 * self.errors["pytorch float16"]:
            yield "the float16 error is more than twice PyTorch's"
        if self.is_clean is False:
            yield "compute-sanitizer found errors"

    def save(self, folder: Path, machine: dict[str, str]) -> None:
        """One file holds the results of all parts."""
        path = folder / "results.json"
        records = json.loads(path.read_text()) if path.exists() else {}
        records[f"{self.case} {self.batch}"] = {"result": asdict(self), "machine": machine}
        path.write_text(json.dumps(records, indent=1))


def load(folder: Path) -> list[Result]:
    paths = sorted(folder.glob("**/results.json"))
    records = {key: x for path in paths for key, x in json.loads(path.read_text()).items()}
    return [Result(**record["result"]) for record in records.values()]


def report(results: Sequence[Result], cases: Sequence[str]) -> Iterator[str]:
    for result in results:
        times = ", ".join(f"{name} {1e3 * x:.3f} ms" for name, x in result.seconds.items())
        errors = ", ".join(f"{name} {x:.1e}" for name, x in result.errors.items())
        sanitizer = {True: "clean", False: "errors", None: "not run"}[result.is_clean]
        yield f"{result.case} at batch {result.batch}: {times}"
        yield f"    errors: {errors}; compute-sanitizer: {sanitizer}"
        yield from (f"    FAILED: {fault}" for fault in result.faults())
    for batch, target in TARGETS.items():
        if measured := [x for x in results if x.batch == batch]:
            ratios = (x.seconds[COMPILED] / x.seconds["graphkiln"] for x in measured)
            mean = statistics.geometric_mean(ratios)
            missing = sorted({*cases} - {x.case for x in measured})
            verdict = (
                f"without {', '.join(missing)}"
                if missing
                else "met"
                if mean >= target
                else "MISSED"
            )
            yield f"batch {batch}: {mean:.2f}x {COMPILED}; the target is {target}x ({verdict})"
