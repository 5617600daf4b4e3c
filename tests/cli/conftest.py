import json
from dataclasses import dataclass

import onnx
import pytest

import graphkiln
from graphkiln.cli import main
from tests.cli import models


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *words):
        assert (self.status, self.out) == (1, "")
        assert self.err.startswith("error: ")
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. An exception that would print a traceback escapes."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "encoder.onnx"
    onnx.save(models.encoder(), path)
    return path


@pytest.fixture(scope="session")
def kiln(source):
    path = source.with_suffix(".kiln")
    with graphkiln.compile(source) as model:
        model.save(path)
    return path
