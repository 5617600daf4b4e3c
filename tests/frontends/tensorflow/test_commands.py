"""The command line, on TensorFlow's files."""

import json
import sys

import keras
import pytest

from graphkiln.cli import main
from graphkiln.frontends.tensorflow.operators import CONVERTERS
from tests.frontends.tensorflow.graphs import build, normal, tf


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit):
            main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture
def graph(tmp_path):
    def layers(x):
        rows = tf.TensorArray(tf.float32, 2).unstack(tf.nn.softsign(x + 1, "bent"))
        return {"y": tf.tanh(rows.read(1))}

    return build(layers, {"x": normal(2, 3)}).saved(tmp_path / "graph.pb")


def test_compile_and_run(command, graph, tmp_path):
    compiled = command("compile", graph, "--outputs", "bent:0", "-o", tmp_path / "m.kiln")
    assert [x["name"] for x in compiled["outputs"]] == ["bent:0"]
    assert [x["name"] for x in command("run", graph)["outputs"]] == ["out/y_0"]


@pytest.mark.parametrize("file", ["saved", "model.keras"])
def test_check_compares_with_tensorflow(command, tmp_path, file):
    model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(3)])
    (model.export if file == "saved" else model.save)(tmp_path / file)
    report = command("check", tmp_path / file, "--shape", "x=2,4")
    assert (report["status"], report["reference"]) == ("agrees", "tensorflow")


def test_check_without_tensorflow(command, graph, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    report = command("check", graph)
    assert (report["status"], report["reference_note"]) == ("agrees", "TensorFlow is not installed")


def test_check_names_the_first_wrong_node(command, graph, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Softsign", CONVERTERS["Relu"])
    culprit = command("check", graph)["first_difference"]
    assert (culprit["node"], culprit["operator"]) == ("bent", "Softsign")


def test_check_lists_what_is_unsupported(command, graph, monkeypatch):
    monkeypatch.delitem(CONVERTERS, "Softsign")
    monkeypatch.delitem(CONVERTERS, "Tanh")
    found = [(x["what"], x["names"]) for x in command("check", graph)["obstacles"]]
    assert found == [("Softsign", ["bent"]), ("Tanh", ["Tanh"])]
