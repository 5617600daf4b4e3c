import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
from torch import nn

from benchmarks import suite
from benchmarks.gpu import results, turns
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.measure import Trial
from benchmarks.gpu.parts import ROOT
from tests.cuda.standin import machine  # noqa: F401
from tests.onnx_models import make_model, node, random, reference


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


def test_jobs_prepare_together_and_measure_alone(tmp_path):
    together, busy = threading.Barrier(3, timeout=60), set()

    def job(name):
        with turns.sharing(tmp_path / "lock") as be_alone:
            busy.add(name)
            together.wait()
            time.sleep(0.05 * name)
            busy.remove(name)
            be_alone()
            busy.add(name)
            time.sleep(0.05)
            company = busy - {name}
            busy.remove(name)
        return company

    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(job, range(3)))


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


def test_the_command_says_when_there_is_no_gpu(machine, tmp_path, monkeypatch, capsys):  # noqa: F811
    machine.devices = 0
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", ["gpu", "vit", "--results", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "finds no GPU" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("case", suite.SUITE)
def test_a_seeded_case_has_the_sizes_of_the_suites(case):
    from benchmarks.gpu import cases

    workload = suite.prepare(case)
    module = cases.module_of(case, workload.feeds)
    with torch.no_grad():
        found = module(*map(torch.from_numpy, workload.feeds.values()))
    (expected,) = reference(workload.path, workload.feeds)
    assert found.shape == expected.shape
    assert found.isfinite().all()
    stored = onnx.load(workload.path, load_external_data=False).graph.initializer
    # An exporter folds batch norms away, and may store a shared matrix twice.
    counts = [x.numel() for _, x in module.named_parameters(remove_duplicate=False)]
    wanted = sum(math.prod(x.dims) for x in stored)
    shared = sum(x.numel() for x in module.parameters())
    assert wanted in (pytest.approx(sum(counts), rel=0.02), pytest.approx(shared, rel=0.02))


@pytest.mark.full
def test_the_gpus_tests_need_only_the_packages_that_the_manual_names():
    program = """
import sys, pytest
from benchmarks.gpu.parts import TESTS
sys.modules |= dict.fromkeys(["ray", "tensorflow", "keras", "archspec", "ziglang", "hypothesis"])
sys.exit(pytest.main(["--collect-only", "-qq", *TESTS]))
"""
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=variables, check=True)
