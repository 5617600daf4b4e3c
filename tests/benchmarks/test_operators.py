"""The operator sweep: what it draws, and that it reports wrong answers and crashes."""

import json
import os

import onnx
import pytest
from typer.testing import CliRunner

from benchmarks.engines import ENGINES
from benchmarks.operators import report
from benchmarks.operators.__main__ import app
from benchmarks.operators.cases import cases
from benchmarks.operators.draw import Draw
from benchmarks.operators.race import Failure, Method, Outcome, race
from tests.onnx_models import reference

QUICK = Method(threads=1, cpu_time=True, rounds=1, round_seconds=0, timeout=300)


def test_a_case_depends_only_on_its_seed_and_name():
    def drawn(seed, *patterns):
        each = [x.draw() for x in cases(seed, patterns) if x.kind == "views/pad"]
        return [(x.model.SerializeToString(), x.feeds["x0"].tobytes()) for x in each]

    assert drawn(1) == drawn(1, "pad") != drawn(2, "pad")


def test_the_copies_of_a_kind_take_every_option():
    draws = [Draw(3, "kind", copy) for copy in range(6)]
    assert sum(x.is_open for x in draws) == 3
    assert sorted(x.pick(*"abc") for x in draws) == list("aabbcc")


def test_an_open_case_is_the_fixed_one_with_named_sizes():
    fixed, opened = (cases(0, ["repeat_kv/0"], is_open=x)[0].draw() for x in (False, True))
    names = [
        [x.dim_param for x in y.model.graph.input[0].type.tensor_type.shape.dim]
        for y in (fixed, opened)
    ]
    assert names == [[""] * 4, ["batch", "", "length", ""]]
    assert (
        reference(fixed.model, fixed.feeds)[0] == reference(opened.model, opened.feeds)[0]
    ).all()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_onnx_runtime_runs_every_case(seed):
    for case in cases(seed):
        drawn = case.draw()
        assert reference(drawn.model, drawn.feeds)[0].size, case.name


@pytest.mark.parametrize("timing", ["--cpu-time", "--threads=2"])
def test_the_command(timing, tmp_path):
    arguments = ["unit_length/0", timing, "--rounds=1", f"--json={tmp_path}/out.json"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    assert "geometric mean" in result.output
    (outcome,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert outcome["description"].startswith("LpNormalization(")
    assert min(outcome["seconds"], outcome["peer_seconds"], outcome["share"]) > 0


def test_cases_can_be_saved(tmp_path):
    assert CliRunner().invoke(app, ["one_hot", f"--save={tmp_path}"]).exit_code == 0
    assert onnx.load(tmp_path / "indexing_one_hot_0.onnx").graph.node[0].op_type == "OneHot"


@pytest.mark.parametrize(
    ("infer", "reason"),
    [(lambda feeds: [feeds["x0"]], "output 0 differs"), (lambda feeds: os.abort(), "crashed")],
)
def test_a_bad_engine_is_a_failure(infer, reason, monkeypatch):
    monkeypatch.setitem(ENGINES, "graphkiln", lambda *_: infer)
    assert reason in race(*cases(0, ["unit_length/0"]), QUICK).reason


def test_the_summary():
    timed = [Outcome(f"a/b/{x}", "Add", 1, x, "map_8", 0.9) for x in (4, 0.5, 2, 4)]
    *lines, last = report.summary([*timed, Failure("a/c/0", "Mul", "hung")])
    assert last.endswith("worst 0.50x, 1 of 4 (25%) under 1.0x, geometric mean 2.00x")
    assert ["a/b/0.5" in x for x in lines if x.endswith("90% in map_8")] == [True]
    assert "failed  a/c/0  Mul: hung" in lines
