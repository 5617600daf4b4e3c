"""One case at one batch size: its errors, its verdict under compute-sanitizer, and a race."""

import copy
import importlib.util
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import graphkiln
from benchmarks.gpu.results import COMPILED, Result
from graphkiln.measurement.timing import interleave, time_call

Call = Callable[[], object]

_PROVIDERS = {"CUDAExecutionProvider": "onnxruntime", "TensorrtExecutionProvider": "tensorrt"}
_RUN_ONCE = """
import sys, numpy, graphkiln
for path in sys.argv[2:]:
    graphkiln.load(path).run(dict(numpy.load(sys.argv[1])))
"""


@dataclass(frozen=True)
class Trial:
    """`export` writes a module as ONNX, given its inputs and a path.

    `be_alone` returns once nothing else runs. All timing comes after it, a peer's own included.
    """

    module: nn.Module
    feeds: Mapping[str, np.ndarray]
    export: Callable[[nn.Module, dict[str, Tensor], Path], Path]
    folder: Path
    device: str = "cuda"
    rounds: int = 7
    seconds_in_a_round: float = 0.2
    be_alone: Callable[[], None] = lambda: None

    def tensors(self, device: str, floats: torch.dtype = torch.float32) -> dict[str, Tensor]:
        given = {name: torch.from_numpy(x).to(device) for name, x in self.feeds.items()}
        return {name: x.to(floats) if x.is_floating_point() else x for name, x in given.items()}

    @torch.no_grad()
    def measure(self, case: str, batch: int) -> Result:
        # The reference is float32 in every product.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        source = self.export(self.module, self.tensors("cpu"), self.folder / "float32.onnx")
        float32, float16 = (
            graphkiln.compile(source, target="cuda", precision=precision, use_banks=False)
            for precision in ("original", "float16")
        )
        is_clean = self.is_clean([float32, float16]) if batch == 1 else None
        full, halves = self.tensors(self.device), self.tensors(self.device, torch.float16)
        reference = copy.deepcopy(self.module).to(self.device)
        expected = reference(*full.values())
        half = reference.half()
        peers = self.peers(half, halves)

        def error(found: object) -> float:
            return float((torch.from_dlpack(found) - expected).abs().max() / expected.abs().max())

        errors = {
            "float32": error(float32(*full.values())),
            "float16": error(float16(*full.values())),
            "pytorch float16": error(half(*halves.values())),
        }
        calls: dict[str, Call] = {
            "graphkiln": lambda: float16(*full.values()),
            "eager": lambda: half(*halves.values()),
            **peers,
        }
        return Result(case, batch, errors, is_clean, self.race(calls))

    def peers(self, half: nn.Module, halves: dict[str, Tensor]) -> dict[str, Call]:
        torch.compiler.reset()
        compiled = torch.compile(half, mode="reduce-overhead", dynamic=False)

        def replay() -> object:
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*halves.values())

        # cuDNN and Inductor choose their kernels by timing them, in the run that follows compiling.
        torch._dynamo.on_compile_end(lambda _: self.be_alone())
        replay()
        self.be_alone()
        calls: dict[str, Call] = {COMPILED: replay}
        if importlib.util.find_spec("onnxruntime"):
            import onnxruntime

            if providers := _PROVIDERS.keys() & onnxruntime.get_available_providers():
                source = self.export(half, halves, self.folder / "float16.onnx")
                calls |= {_PROVIDERS[x]: _session(source, x, halves) for x in sorted(providers)}
        return calls

    def is_clean(self, models: list[graphkiln.Model]) -> bool | None:
        """None if compute-sanitizer is not installed."""
        if (sanitizer := shutil.which("compute-sanitizer")) is None:
            return None
        np.savez(feeds := self.folder / "feeds.npz", **self.feeds)
        paths = [self.folder / f"{position}.kiln" for position in range(len(models))]
        for model, path in zip(models, paths, strict=True):
            model.save(path)
        # cuda-bindings asks the driver for every function that it knows, and some are refused.
        flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
        command = [sanitizer, *flags, sys.executable, "-c", _RUN_ONCE, feeds]
        return subprocess.run([*command, *paths], stdout=sys.stderr).returncode == 0

    def race(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """The engines alternate. Each call is timed until the device has finished it."""
        wait = getattr(torch, self.device).synchronize

        def seconds(call: Call) -> float:
            return time_call(lambda: (call(), wait()))

        def timer(call: Call) -> Callable[[], float]:
            # The first calls compile, choose algorithms and record graphs.
            least = min(seconds(call) for _ in range(5))
            count = max(int(self.seconds_in_a_round / least), 3)
            return lambda: statistics.median(seconds(call) for _ in range(count))

        medians = interleave({name: timer(call) for name, call in calls.items()}, self.rounds)
        return {name: statistics.median(times) for name, times in medians.items()}


def _session(source: Path, provider: str, tensors: dict[str, Tensor]) -> Call:
    """With its inputs and outputs on the device, as the other engines have theirs."""
    import onnxruntime

    settings = {"trt_fp16_enable": True} if provider.startswith("Tensorrt") else {}
    session = onnxruntime.InferenceSession(source, providers=[(provider, settings)])
    if provider not in session.get_providers():
        raise SystemExit(f"{provider} is installed, but cannot start.")
    binding = session.io_binding()
    for name, x in tensors.items():
        dtype = np.dtype(str(x.dtype).removeprefix("torch."))
        binding.bind_input(name, "cuda", x.device.index, dtype, x.shape, x.data_ptr())
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    return lambda: session.run_with_iobinding(binding)
