import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, report
from benchmarks.results import (
    FASTER_PEER,
    CaseResult,
    Machine,
    Measurement,
    Results,
    Setup,
    speedup,
)

ENGINES = ("graphkiln", "onnxruntime", "openvino")


def case(name, *rounds, in_suite=True, error=0.0):
    measurements = (Measurement(tuple(each), error, 10**8, 0.5) for each in rounds)
    return CaseResult(name, in_suite, dict(zip(ENGINES, measurements, strict=False)), 3.0)


RESULTS = Results(
    Setup(ENGINES, 2, 1, 1, 0.25, open_axes=False, warm_cache=False, options={}),
    Machine("a <processor>", {"numpy": "2"}, "abc123"),
    (
        case("a", [0.001], [0.002], [0.004]),
        case("b", [0.001], [0.032], [0.008]),
        case("extra", [0.001], [0.1], [0.1], in_suite=False, error=1e-3),
    ),
)


def test_the_suites_mean_is_against_the_faster_peer_of_each_case():
    means = json.loads(report.as_json(RESULTS))["suite_speedup"]
    assert means["onnxruntime"]["value"] == pytest.approx(8)
    assert means[FASTER_PEER]["value"] == pytest.approx(4)


def test_a_slow_spell_that_hits_both_engines_leaves_the_interval_narrow():
    load = np.array([1, 1, 3, 2, 1, 5, 2])
    ratio = speedup([case("a", load, 1.5 * load)], "onnxruntime")
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((1.5, 1.5, 1.5))


def test_the_interval_usually_holds_the_true_ratio():
    noise = np.random.default_rng(0).lognormal(0, 0.1, (200, 2, 7))
    ratios = [speedup([case("a", ours, 1.3 * theirs)], "onnxruntime") for ours, theirs in noise]
    assert np.mean([ratio.low <= 1.3 <= ratio.high for ratio in ratios]) > 0.9


def test_wrong_answers_are_listed():
    assert RESULTS.wrong_answers()[0] == "graphkiln on extra: relative error 1.0e-03"


@pytest.mark.parametrize(("theirs", "wrong"), [(0.02, []), (0.015, ["graphkiln"])])
def test_a_quantised_case_is_held_to_onnx_runtimes_distance(theirs, wrong):
    quantized = replace(case("q", [1], [2], [3], error=0.02), quantized_error=theirs)
    results = replace(RESULTS, cases=(quantized,))
    assert [line.split()[0] for line in results.wrong_answers()] == wrong
    assert f"| q | 2.00e-02 | 2.00e-02 | {theirs:.2e} |" in report.as_markdown(results)


def test_a_peer_that_cannot_run_a_case_is_reported():
    missed = replace(case("c", [0.001], [0.002]), absences=("openvino cannot run the model",))
    results = replace(RESULTS, cases=(*RESULTS.cases, missed))
    page = report.as_markdown(results)
    assert "| c | 1.00 | 2.00 | - | 2.00x (2.00-2.00) | - | 2.00x (2.00-2.00) |" in page
    assert "c: openvino cannot run the model" in page
    assert "openvino" not in json.loads(report.as_json(results))["suite_speedup"]


def test_markdown_has_the_figures_and_where_they_came_from():
    page = report.as_markdown(RESULTS)
    assert "| a | 1.00 | 2.00 | 4.00 | 2.00x (2.00-2.00) | 4.00x (4.00-4.00) |" in page
    assert page.index("geometric mean") < page.index("| extra |")
    assert "commit abc123" in page


def test_bars_are_proportional_to_time():
    bars = ElementTree.fromstring(chart.as_svg(RESULTS)).findall("{*}rect[@x]")
    widths = np.array([float(bar.get("width")) for bar in bars])
    assert widths[:3] / widths[0] == pytest.approx([1, 2, 4])
