"""`torch.compile`, the tuner, the commands and the adapters, with the CUDA back end."""

import contextlib
import ctypes
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import graphkiln
import graphkiln.onnxruntime
from graphkiln import InputError, OptionError, TargetError
from graphkiln.adapters import torch_backend
from graphkiln.runtime.cuda import dlpack
from graphkiln.tuning.search import Search
from tests.cli.conftest import cli  # noqa: F401
from tests.cuda import driver, models, standin
from tests.cuda.standin import gpu, machine  # noqa: F401
from tests.onnx_models import operator_model, random

needs_a_gpu = pytest.mark.skipif(not standin.IS_REAL, reason="it needs a GPU, and TEST_GPU=1")


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(module, **arguments):
    return torch.compile(module, backend=torch_backend.compile_graph, **arguments)


@pytest.fixture
def current(machine, monkeypatch):  # noqa: F811
    """Every tensor passes for one on the stand-in's device. Gives PyTorch's current stream."""
    stream, view, lent = types.SimpleNamespace(cuda_stream=driver.new_stream()), dlpack.View, []

    def lend(view_, address, shape, dtype_name, tensor):
        memory = (ctypes.c_uint8 * tensor.nbytes).from_address(address)
        machine.live[address] = "memory", np.frombuffer(memory, np.uint8)
        lent.append(tensor)
        plain(view_, address, shape, dtype_name, tensor)

    plain = view.__init__
    monkeypatch.setattr(view, "__init__", lend)
    monkeypatch.setattr(torch_backend, "_is_on_gpu", torch.is_tensor)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    yield stream
    driver.synchronize()
    for tensor in lent:
        machine.live.pop(tensor.data_ptr(), None)


def test_a_call_joins_the_current_stream_and_does_not_wait(machine, current):  # noqa: F811
    module = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    ours, x, later = compiled(module), torch.zeros(16, 4).T, torch.randn(4, 16)
    ours(x)
    machine.calls.clear()
    driver.enqueue(current.cuda_stream, lambda: x.copy_(later))
    first = ours(x)
    # The arena is shared, so a run on another stream must wait for that one.
    current.cuda_stream = driver.new_stream()
    second = ours(x)
    assert not [name for name in machine.names() if "Synchronize" in name or "Memcpy" in name]
    driver._drain(driver._stream(current.cuda_stream))
    for found in (first, second):
        torch.testing.assert_close(found, module(later))
    assert not machine.violations


def test_a_call_that_checks_indices_waits(current):
    ours = compiled(table := nn.Embedding(5, 4))
    torch.testing.assert_close(ours(torch.tensor([1, 3])), table.weight[[1, 3]])
    with pytest.raises(InputError, match="index 7 is out of range"):
        ours(torch.tensor([1, 7]))


def test_the_operators_that_pytorch_chooses_on_a_gpu(current):
    def normalised(x, gain, mean, variance):
        x = torch.ops.aten.cudnn_batch_norm(x, gain, mean, mean, variance, False, 0.1, 1e-5)[0]
        return torch.ops.aten._fused_rms_norm(x, [3], gain, 1e-5)[0]

    x, gain, mean, variance = torch.randn(2, 3, 3), torch.randn(3), torch.randn(3), torch.rand(3)
    found = compiled(normalised)(x, gain, mean, variance)
    driver.synchronize()
    expected = nn.functional.batch_norm(x, mean, variance, gain, mean)
    torch.testing.assert_close(found, nn.functional.rms_norm(expected, [3], gain, 1e-5))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(16, 32, 3), nn.BatchNorm1d(32), nn.GELU())
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.left, self.right = nn.Linear(32, 16), nn.Linear(32, 16)

    def forward(self, x):
        x = self.layer(self.stem(x).transpose(1, 2))
        return self.left(x) @ self.right(x).transpose(1, 2)


def test_a_module_in_float16_uses_tensor_cores_throughout(gpu):  # noqa: F811
    module, x = Block().eval().half(), torch.randn(1, 16, 10).half()
    model = graphkiln.compile(module, (x,), target="cuda")
    assert models.product_types(model) == {"float16"}
    models.assert_close(model(x), module.float()(x.float()), 3e-3)


def test_a_tensor_with_no_memory_is_refused(gpu):  # noqa: F811
    with pytest.raises(InputError, match="input 'x'"):
        models.on_gpu(models.scaled())(torch.ones(2, 4, device="meta"))


def test_a_cpu_target_for_gpu_tensors_is_refused(current):
    pytest.importorskip("archspec.cpu", reason="needs archspec: pip install archspec")
    with pytest.raises(OptionError, match="the tensors are on a GPU"):
        compiled(nn.ReLU(), options={"target": "native"})(torch.ones(3))


@needs_a_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_a_cuda_module_on_a_side_stream(dtype, tolerance):
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(4, 3, 8, 8)
    expected = module(x)
    ours, x = compiled(module.to("cuda", dtype)), x.to("cuda", dtype)
    ours(late := torch.zeros_like(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        found = ours(late.copy_(x)).float().cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@needs_a_gpu
def test_tensors_of_pytorch_pass_by_dlpack():
    model, x = models.on_gpu(models.scaled()), torch.zeros(3, 4, device="cuda")
    model(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        found = torch.from_dlpack(model(x.fill_(3)))
    assert found.is_cuda
    assert found.tolist() == [[6] * 4] * 3


def test_the_tuner_fills_a_bank_that_compiling_reads(gpu, tmp_path, monkeypatch):  # noqa: F811
    if not standin.IS_REAL:
        for name, value in standin.environment().items():
            monkeypatch.setenv(name, value)
    model, feeds = operator_model("MatMul", random(32, 32), random(32, 64), constant=[1])
    options = {"target": "cuda", "op_bank_path": tmp_path, "precision": "float16"}
    # One step, in place of a short budget that a busy machine would use up before the first.
    step = Search.step
    monkeypatch.setattr("graphkiln.tuning.search._SCREENS_IN_A_ROUND", 1)
    monkeypatch.setattr(Search, "step", lambda *given: step(*given) and False)
    tuning = graphkiln.tune(model, job="operator", budget=600, **options)
    models.assert_close(tuning.model.run(feeds)["y0"], feeds["x0"] @ random(32, 64), 3e-3)
    assert list((tmp_path / tuning.model.target).glob("*.json"))
    for threads in (1, 7):
        (kernel,) = graphkiln.compile(model, threads=threads, **options).summary()["kernels"]
        assert kernel["config_source"] == str(tmp_path)
        assert kernel["config"] == tuning.model.summary()["kernels"][0]["config"]


def test_tuning_for_another_gpu_is_refused(machine):  # noqa: F811
    with pytest.raises(TargetError, match=r"cannot tune for cuda:sm_80: .* is cuda:sm_90"):
        graphkiln.tune(models.scaled(), target="cuda:sm_80")


def test_tuning_for_a_gpu_on_a_cluster_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # A machine with a GPU may lack it.
    with pytest.raises(OptionError, match="a Ray cluster tunes only for CPUs"):
        graphkiln.tune(models.scaled(), target="cuda:sm_80", ray="local")


def test_the_adapters_follow_the_global_target(gpu):  # noqa: F811
    graphkiln.configure(target="cuda")
    try:
        session = graphkiln.onnxruntime.InferenceSession(models.scaled().SerializeToString())
        (found,) = session.run(None, {"x": (x := random(3, 4))})
    finally:
        graphkiln.configure(target=None)
    np.testing.assert_array_equal(found, 2 * x)
    assert standin.IS_REAL or "cuGraphLaunch" in driver.machine.names()


def test_the_commands(gpu, cli, tmp_path):  # noqa: F811
    (tmp_path / "m.onnx").write_bytes(models.cnn()[0].SerializeToString())
    flags = ["--target", "cuda", "--precision", "bfloat16"]
    assert cli("compile", "m.onnx", "-o", "m.kiln", *flags).status == 0
    assert cli("run", "m.kiln").status == 0
    assert "cuda:sm_" in cli("inspect", "m.kiln", "--verify").out
    report = cli("check", "m.onnx", "--json", *flags).json
    assert report["tolerance"] == 0.1
    assert [output["agrees"] for output in report["outputs"]] == [True]


@needs_a_gpu
def test_a_negated_view_on_the_gpu_has_its_own_values():
    x = torch.randn(3, 4, device="cuda")
    found = models.on_gpu(models.scaled())(torch._neg_view(x))
    torch.testing.assert_close(torch.from_dlpack(found), -2 * x)
