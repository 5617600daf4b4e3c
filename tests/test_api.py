import subprocess
import sys

import pytest

import graphkiln
from graphkiln import api
from tests.cli import models


@pytest.fixture(autouse=True)
def _nothing_configured(monkeypatch):
    monkeypatch.setattr(api, "_global_settings", {})


@pytest.fixture(scope="module")
def kiln(tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "encoder.kiln"
    with graphkiln.compile(models.encoder()) as model:
        model.save(path)
    return path


def test_a_saved_model_runs(kiln):
    feeds = models.feeds()
    with graphkiln.load(kiln, threads=1) as model:
        assert isinstance(model, graphkiln.Model)
        assert model.inputs[0] == graphkiln.TensorSpec("ids", feeds["ids"].dtype, ("batch", "seq"))
        models.assert_right(model.run(feeds)["scores"], **feeds)


def test_the_narrowest_level_decides_where_the_dump_goes(tmp_path):
    def written():
        return {path.name for path in tmp_path.iterdir()}

    session = graphkiln.Session(options={"dump_dir": tmp_path / "session"})
    graphkiln.configure(dump_dir=tmp_path / "global")
    session.compile(models.encoder(), dump_dir=tmp_path / "graph").close()
    assert written() == {"graph"}
    session.compile(models.encoder()).close()
    assert written() == {"graph", "session"}
    graphkiln.compile(models.encoder()).close()
    assert written() == {"graph", "session", "global"}


def test_loading_takes_its_limit_from_the_levels(kiln):
    feeds = models.feeds(16, 512)
    graphkiln.configure(max_memory_bytes=1, optimize=False)
    with pytest.raises(graphkiln.GraphkilnError, match="max_memory_bytes"):
        graphkiln.load(kiln).run(feeds)
    models.assert_right(
        graphkiln.Session(max_memory_bytes=10**9).load(kiln)(*feeds.values()), **feeds
    )
    graphkiln.configure(max_memory_bytes=None)
    models.assert_right(graphkiln.load(kiln)(*feeds.values()), **feeds)


def test_each_level_checks_its_options_at_once():
    for level in (graphkiln.configure, graphkiln.Session):
        with pytest.raises(graphkiln.OptionError, match="Did you mean 'threads'"):
            level(thraeds=2)
    with pytest.raises(graphkiln.OptionError, match="'target' cannot change"):
        graphkiln.load("model.kiln", target="zen3")


def test_example_inputs_are_refused():
    with pytest.raises(graphkiln.UnsupportedError, match="example_inputs"):
        graphkiln.compile(models.encoder(), models.feeds())


def test_loading_and_running_import_only_numpy(kiln):
    program = """
import sys
before = set(sys.modules)
import graphkiln
graphkiln.load(sys.argv[1]).run({"ids": [[1]], "mask": [[1]]})
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    imported = subprocess.check_output([sys.executable, "-c", program, kiln], text=True).split()
    assert {name for name in imported if not name.startswith("_")} == {"graphkiln", "numpy"}


def test_a_compiled_file_is_known_in_any_case(kiln, tmp_path):
    (tmp_path / "M.KILN").write_bytes(kiln.read_bytes())
    assert graphkiln.profile(tmp_path / "M.KILN", models.feeds(), runs=1).kernels
