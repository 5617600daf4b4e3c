"""The outcomes as tables: every case, the goals, and the losers with the kernels at fault."""

from collections.abc import Callable, Iterator, Sequence

from benchmarks.families.measure import FORMS, LEAST_OPEN_OVER_FIXED, PEER, Outcome
from benchmarks.report import Sheet, milliseconds
from benchmarks.results import speedup

_LEAST_MEAN = 1.45
_MOST_COMPILE_RATIO = 1.5


def _compile_ratio(outcome: Outcome) -> float:
    return outcome.races["open"].compile_seconds / outcome.races["fixed"].compile_seconds


def row(outcome: Outcome) -> list[str]:
    def each_form(text: Callable[[str], str]) -> Iterator[str]:
        return (text(form) if form in outcome.races else "-" for form in FORMS)

    return [
        outcome.name,
        *each_form(lambda form: milliseconds(outcome.seconds(form))),
        *each_form(lambda form: f"{outcome.speedup(form):.2f}x"),
        f"{outcome.open_over_fixed:.2f}" if outcome.has_both else "-",
        *each_form(lambda form: f"{outcome.races[form].compile_seconds:.1f}"),
    ]


def _cases(outcomes: Sequence[Outcome]) -> Sheet:
    return Sheet(
        "graphkiln's time, its speed-up over ONNX Runtime, and the CPU time of its compile",
        [
            "Case",
            *(f"{form}, ms" for form in FORMS),
            *FORMS,
            "open over fixed",
            *(f"compile {form}, s" for form in FORMS),
        ],
        [row(outcome) for outcome in outcomes],
    )


def _goals(outcomes: Sequence[Outcome]) -> Sheet:
    rows = []

    def goal(figure: str, found: str, wanted: str, is_met: bool) -> None:
        rows.append([figure, found, wanted, "yes" if is_met else "no"])

    failures = sum(len(x.failures) for x in outcomes)
    goal("Failures and wrong answers", str(failures), "0", not failures)
    for form in FORMS:
        raced = [x for x in outcomes if form in x.races]
        if mean := speedup([x.races[form] for x in raced], PEER):
            found = f"{mean.value:.2f}x ({mean.low:.2f}-{mean.high:.2f})"
            goal(f"Geometric mean, {form}", found, f"{_LEAST_MEAN}x", mean.value >= _LEAST_MEAN)
            worst, name = min((x.speedup(form), x.name) for x in raced)
            goal(f"Least speed-up, {form}", f"{worst:.2f}x ({name})", "1.00x", worst >= 1)
    if both := [x for x in outcomes if x.has_both]:
        worst, name = min((x.open_over_fixed, x.name) for x in both)
        least = LEAST_OPEN_OVER_FIXED
        goal("Least speed, open over fixed", f"{worst:.2f} ({name})", f"{least}", worst >= least)
        worst, name = max((_compile_ratio(x), x.name) for x in both)
        most = _MOST_COMPILE_RATIO
        goal(
            "Most compile time, open over fixed", f"{worst:.2f} ({name})", f"{most}", worst <= most
        )
    return Sheet("Goals", ["Figure", "Found", "Goal", "Met"], rows)


def _losers(outcomes: Sequence[Outcome]) -> Sheet:
    losers = [(x, form) for x in outcomes for form in x.culprits]
    rows = []
    for outcome, form in sorted(losers, key=lambda pair: pair[0].speedup(pair[1])):
        head = [f"{outcome.name}, {form}", f"{outcome.speedup(form):.2f}x"]
        for culprit in outcome.culprits[form]:
            rows.append([*head, culprit.kernel, culprit.node, f"{culprit.lost_share:.0%}"])
            head = ["", ""]
    return Sheet(
        f"Slower than ONNX Runtime, or open and under {LEAST_OPEN_OVER_FIXED} of the fixed speed",
        ["Case", "Speed-up", "Kernel", "Node", "Share of a run beyond its roofline"],
        rows,
    )


def sheets(outcomes: Sequence[Outcome]) -> list[Sheet]:
    return [x for x in (_cases(outcomes), _goals(outcomes), _losers(outcomes)) if x.rows]
