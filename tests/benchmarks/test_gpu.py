import pytest
import torch
from torch import nn

from benchmarks.gpu import results
from benchmarks.gpu.measure import Trial
from tests.cuda.standin import machine  # noqa: F401
from tests.onnx_models import make_model, node, random


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_trial_finds_a_wrong_model(machine, tmp_path, monkeypatch, factor):  # noqa: F811
    """PyTorch runs on the CPU here, and eager mode stands for the compiled peer."""
    torch.manual_seed(0)
    module, feeds = nn.Linear(32, 16, bias=False), {"x": random(4, 32)}

    def export(module, tensors, path):
        weights = {"w": factor * module.weight.numpy(force=True).T}
        path.write_bytes(
            make_model([node("MatMul", "x,w", "y")], feeds, ["y"], weights).SerializeToString()
        )
        return path

    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    monkeypatch.setattr(Trial, "is_clean", lambda *_: True)
    Trial(module, feeds, export, tmp_path, "cpu", 1, 0).measure("linear", 1).save(tmp_path, {})
    (result,) = results.load(tmp_path)
    assert len(list(result.faults())) == (0 if factor == 1 else 2)
    assert list(result.seconds) == ["graphkiln", "eager", results.COMPILED]


def test_the_report_holds_the_geometric_mean_to_the_target():
    errors = {"float32": 1e-6, "float16": 1e-3, "pytorch float16": 1e-3}
    found = [
        results.Result(case, batch, errors, None, {"graphkiln": 1, results.COMPILED: peer})
        for case, batch, peer in (("a", 1, 4), ("b", 1, 0.25), ("a", 32, 2))
    ]
    assert list(results.report(found, ["a", "b"]))[-2:] == [
        "batch 1: 1.00x reduce-overhead; the target is 1.1x (MISSED)",
        "batch 32: 2.00x reduce-overhead; the target is 0.9x (without b)",
    ]
