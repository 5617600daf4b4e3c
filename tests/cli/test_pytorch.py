import pytest
import torch
from torch import nn

from graphkiln.frontends.torch.registry import CONVERTERS, Converter
from tests.frontends.torch.modules import floats, module_of


def save(module, path):
    dynamic = [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(module, (floats(2, 4),), dynamic_shapes=dynamic), path)
    return path


@pytest.fixture
def program(tmp_path):
    torch.manual_seed(0)
    return save(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Softmax(1)).eval(), tmp_path / "m.pt2")


def test_compile_run_and_check(cli, program):
    assert cli("compile", program, "-o", "m.kiln", "--shape", "input=batch,4").status == 0
    for model in (program, "m.kiln"):
        assert cli("run", model, "--json").json["outputs"][0]["shape"] == [1, 8]
    assert "agrees with PyTorch" in cli("check", program).out
    assert (
        cli("check", program, "--inputs", "0", "--outputs", "1", "--json").json["status"]
        == "agrees"
    )


def test_check_finds_the_node_that_differs(cli, program, monkeypatch):
    assert cli("check", program).status == 0
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.tanh.default, Converter(lambda x: x))
    assert "first node that differs is '1/tanh'" in cli("check", program).out


def test_check_lists_unsupported_operators(cli, tmp_path):
    outcome = cli("check", save(module_of(lambda x: x.lgamma().digamma()), tmp_path / "m.pt2"))
    assert outcome.status == 1
    assert "aten.lgamma" in outcome.out
    assert "aten.digamma" in outcome.out


def test_a_state_dict_is_named(cli, tmp_path):
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "m.pt")
    for command in (["run"], ["check"], ["compile", "-o", "m.kiln"]):
        cli(*command, "m.pt").assert_refused("state dict")
