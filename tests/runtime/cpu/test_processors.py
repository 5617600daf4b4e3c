"""Files and exported libraries on older and other processors, under emulation."""

import json
import platform
import subprocess
import sys
import warnings

import numpy as np
import pytest

import graphkiln
from tests import tools
from tests.backends.cpu.machines import NATIVE, assert_close
from tests.backends.cpu.networks import every_template
from tests.export import programs
from tests.onnx_models import make_model, node, random, reference

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")

LOAD = """
import json, sys, warnings
import numpy as np
import graphkiln

report = {}
for path in sys.argv[1:]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            model = graphkiln.load(path)
    except graphkiln.TargetError as error:
        report[path] = {"error": str(error)}
    else:
        np.save(path, model(np.load("x.npy")))
        report[path] = {"target": model.target, "warnings": [str(x.message) for x in caught]}
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A folder with a file and an exported example for each choice of targets."""
    tools.require("qemu-x86_64")
    folder, (source, x) = tmp_path_factory.mktemp("fleet"), every_template()
    np.save(folder / "x.npy", x)
    for target in ("portable", "x86-64-avx", "x86-64-v4"):
        model = graphkiln.compile(source, target=target, threads=2)
        model.save(folder / f"{target}.kiln")
        programs.export_model(model, folder / target)
        command = *tools.c_compiler(), "example.c", "libkiln_model.a", "-lm", "-pthread"
        programs.call(*command, "-o", "a.out", cwd=folder / target)
    return folder, model, x, reference(source, {"x": x})[0]


@on_x86
@pytest.mark.parametrize(
    ("processor", "best", "has_avx", "unused"),
    [
        ("Nehalem", "x86-64-v2", False, {}),
        ("SandyBridge", "x86-64-v2", True, {"portable": "avx"}),
        ("Haswell", "x86-64-v3", True, {"x86-64-avx": "avx2, fma"}),
    ],
)
def test_older_processors(fleet, processor, best, has_avx, unused):
    folder, model, x, expected = fleet
    # That variable would force the host's instructions on NumPy.
    emulator = ["qemu-x86_64", "-cpu", processor, "-U", "OPENBLAS_CORETYPE"]
    chosen = {"portable": best, "x86-64-avx": "x86-64-avx" if has_avx else None, "x86-64-v4": None}
    files = [f"{name}.kiln" for name in chosen]
    report = json.loads(programs.call(*emulator, sys.executable, "-c", LOAD, *files, cwd=folder))
    for name, target in chosen.items():
        outcome, example = report[f"{name}.kiln"], [*emulator, "./a.out"]
        if target is None:
            command = [*example, "kiln_model.weights"]
            refused = subprocess.run(command, cwd=folder / name, capture_output=True, text=True)
            assert refused.returncode == 1
            for message in (outcome["error"], refused.stderr):
                assert ("avx512f" if name == "x86-64-v4" else "lacks avx.") in message
                assert "graphkiln compile" in message
            continue
        assert outcome["target"] == target
        assert [f"'s {unused[name]} unused" in x for x in outcome["warnings"]] == (
            [True] if name in unused else []
        )
        assert_close(np.load(folder / f"{name}.kiln.npy"), expected, 1e-4)
        in_c, outputs = programs.run_example(example, folder / name, model, {"x": x})
        assert in_c == target
        assert_close(outputs["y"], expected, 1e-4)


@pytest.mark.skipif("avx512_vnni" not in NATIVE.extensions, reason="needs AVX-512 VNNI")
def test_unused_byte_instructions_give_one_warning_that_a_filter_silences(tmp_path):
    weights = {"w": np.arange(64, dtype=np.int8).reshape(8, 8)}
    source = make_model(
        [node("MatMulInteger", "x,w", "y")], {"x": (np.uint8, [4, 8])}, ["y"], weights
    )
    graphkiln.compile(source, target="x86-64-v4").save(path := tmp_path / "m.kiln")
    with pytest.warns(RuntimeWarning, match="avx512_vnni.* unused") as caught:
        graphkiln.load(path)
    assert [x.filename for x in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".* unused")
        graphkiln.load(path)


def test_targets_share_one_copy_of_large_weights():
    w, x = random(700, 333), random(30, 700)
    source = make_model([node("MatMul", "x,w", "y")], {"x": x}, ["y"], {"w": w})
    model = graphkiln.compile(source, target=["portable", "aarch64"])
    assert model.summary()["weight_bytes"] < 1.02 * w.nbytes
    assert_close(model(x), x @ w.astype(np.float64))


@pytest.mark.full
def test_a_portable_minilm_is_little_larger():
    from benchmarks.suite import prepare

    path = prepare("minilm128").path
    sizes = [
        graphkiln.compile(path, target=x).summary()["file_bytes"] for x in ("native", "portable")
    ]
    print(f"portable is {sizes[1] / sizes[0]:.3f} times native")
    assert sizes[1] <= 1.3 * sizes[0]


def on_a_board(model, folder, feeds):
    programs.export_model(model, folder)
    command = [
        *programs.arm_emulator("cortex-a57"),
        programs.build_for_arm(folder, "libkiln_model.a"),
    ]
    return programs.run_example(command, folder, model, feeds)[1].values()


@pytest.mark.full
@pytest.mark.parametrize("case", ["mobilenetv2", "minilm16"])
def test_real_models_on_a_jetsons_cores(tmp_path, case):
    from benchmarks.suite import prepare

    work = prepare(case, open_axes=True)
    model = graphkiln.compile(work.path, shapes=work.shapes, target="cortex-a57")
    expected = reference(work.path, work.feeds)
    for found, wanted in zip(on_a_board(model, tmp_path, work.feeds), expected, strict=True):
        assert_close(found, wanted, 1e-4)


def test_a_board_without_the_dot_product_refuses_code_that_uses_it(tmp_path):
    weights = {"w": np.arange(64, dtype=np.int8).reshape(8, 8)}
    source = make_model(
        [node("MatMulInteger", "x,w", "y")], {"x": (np.uint8, [4, 8])}, ["y"], weights
    )
    with pytest.raises(AssertionError, match="is for cortex-a76, but this machine lacks asimddp"):
        on_a_board(graphkiln.compile(source, target="cortex-a76"), tmp_path, {"x": np.ones((4, 8))})
