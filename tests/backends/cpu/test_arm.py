"""NEON code under emulation: one network, and the templates' own property tests."""

import pytest

import graphkiln
from tests.backends.cpu import machines
from tests.backends.cpu.chains import test_chain
from tests.backends.cpu.gemm import test_int8_matmul
from tests.backends.cpu.machines import assert_close, kernel_names
from tests.backends.cpu.networks import every_template
from tests.backends.cpu.templates import (
    test_conv_algorithms,
    test_roi_pool,
    test_scatter,
    test_selection,
    test_stencil,
    test_templates,
)
from tests.export.programs import Emulated
from tests.onnx_models import reference

PROPERTIES = [
    test
    for module in (
        test_templates,
        test_chain,
        test_int8_matmul,
        test_roi_pool,
        test_scatter,
        test_selection,
        test_stencil,
        test_conv_algorithms,
    )
    for name, test in vars(module).items()
    if name.startswith("test_")
    and test.__code__.co_varnames[: test.__code__.co_argcount] == ("seed",)
]


def test_a_network_of_every_template():
    source, x = every_template()
    model = graphkiln.compile(source, target="aarch64", threads=2)
    for template in ("conv", "winograd", "depthwise", "reduce", "matmul", "attention"):
        assert any(template in name for name in kernel_names(model))
    assert_close(Emulated(model, "cortex-a53")(x), reference(source, {"x": x})[0], 1e-4)


@pytest.mark.parametrize("processor", ["cortex-a57", "cortex-a76"])
def test_products_of_bytes(processor):
    with machines.emulating(processor):
        test_int8_matmul.test_matmul(1)
        test_int8_matmul.test_convolution(1)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "test", PROPERTIES, ids=lambda x: f"{x.__module__.rpartition('.')[2]}.{x.__name__}"
)
def test_properties(test, seed):
    with machines.emulating("cortex-a76" if seed % 3 == 2 else "cortex-a57"):
        test(seed)
