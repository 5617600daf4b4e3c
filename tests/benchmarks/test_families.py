import json
import os
from collections import Counter
from concurrent.futures.process import BrokenProcessPool

import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

from benchmarks.families import report
from benchmarks.families.__main__ import app
from benchmarks.families.cases import CASES
from benchmarks.families.export import fix_sizes
from benchmarks.families.measure import ENGINES, Culprit, Outcome, in_child, measure
from benchmarks.results import CaseResult, Measurement, Setup
from tests.cli import models

SETUP = Setup(ENGINES, 1, 1, 2, round_seconds=0, open_axes=False, warm_cache=True, options={})


def outcome(name, **forms):
    """Each form is graphkiln's seconds, ONNX Runtime's, and those of the compile."""
    races = {}
    for form, (*seconds, compiling) in forms.items():
        engines = {x: Measurement((t,), 0, 0, 0) for x, t in zip(ENGINES, seconds, strict=True)}
        races[form] = CaseResult(name, True, engines, compiling)
    return Outcome(name, races)


def test_every_exporter_has_cases_and_every_case_has_open_sizes():
    assert min(Counter(case.exporter for case in CASES.values()).values()) >= 5
    for case in CASES.values():
        names = {x for given in case.inputs.values() for x in given.shape if isinstance(x, str)}
        assert names, case.name
        assert names - {"batch"} <= case.sizes.keys() <= names, case.name


def test_a_form_that_fails_leaves_the_other_to_be_raced(tmp_path):
    files = {"fixed": tmp_path / "fixed.onnx", "open": tmp_path / "open.onnx"}
    onnx.save(models.encoder(), files["open"])
    fix_sizes(files["open"], feeds := models.feeds(), files["fixed"])
    inputs = onnxruntime.InferenceSession(files["fixed"]).get_inputs()
    assert {x.name: tuple(x.shape) for x in inputs} == {name: x.shape for name, x in feeds.items()}
    files["open"].write_text("not a model")
    measure(found := Outcome("encoder"), files, feeds, SETUP, cpu_time=True)
    assert list(found.failures) == ["open"]
    assert "FormatError" in found.failures["open"]
    assert list(found.races) == ["fixed"]
    assert found.races["fixed"].engines["graphkiln"].error < 1e-5
    assert found.races["fixed"].compile_seconds > 0
    assert bool(found.culprits) == (found.speedup("fixed") < 1)


def test_a_crash_stays_in_its_process():
    with pytest.raises(BrokenProcessPool):
        in_child(os._exit, 1)


def test_the_goals_and_the_losers():
    steady = outcome("steady", fixed=(1, 4, 2), open=(1, 8, 2))
    cliff = outcome("cliff", fixed=(1, 1, 2), open=(2, 1, 4))
    assert [x.loses(form) for x in (steady, cliff) for form in x.races] == [0, 0, 0, 1]
    assert outcome("wins_but_falls", fixed=(1, 4, 1), open=(2, 4, 1)).loses("open")
    cliff.culprits["open"] = [Culprit("copy_N", "Tile", 0.5)]
    refused = Outcome("refused", failures={"fixed": "no", "open": "no"})
    cases, goals, losers = report.sheets([steady, cliff, refused])
    assert cases.rows[1] == ["cliff", "1000", "2000", "1.00x", "0.50x", "0.50", "2.0", "4.0"]
    assert [(found, met) for _, found, _, met in goals.rows] == [
        ("2", "no"),
        ("2.00x (2.00-2.00)", "yes"),
        ("1.00x (cliff)", "yes"),
        ("2.00x (2.00-2.00)", "yes"),
        ("0.50x (cliff)", "no"),
        ("0.50 (cliff)", "no"),
        ("2.00 (cliff)", "no"),
    ]
    assert losers.rows == [["cliff, open", "0.50x", "copy_N", "Tile", "50%"]]


@pytest.mark.full
def test_a_case_of_each_exporter_is_raced(tmp_path):
    for package in ("transformers", "onnxscript", "tf2onnx"):
        pytest.importorskip(package)
    flags = ["--cases", "gcn,two_towers,deepfm", "--rounds", "1", "--warm-cache"]
    result = CliRunner().invoke(app, [*flags, "--json", str(tmp_path / "found.json")])
    assert result.exit_code == 0, result.output
    cases = json.loads((tmp_path / "found.json").read_text())["cases"]
    assert [list(case["races"]) for case in cases] == [["fixed", "open"]] * 3
