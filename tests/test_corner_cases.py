"""Whole models at the edges of what the compiler handles, against ONNX Runtime."""

import pytest

from tests.onnx_models import check_model, make_model, node, random


@pytest.mark.parametrize("activation", ["HardSwish", "Softsign", "Mish", "Gelu"])
@pytest.mark.parametrize(("layer", "weights"), [("MatMul", (4, 6)), ("Conv", (6, 4, 1))])
def test_an_activation_that_multiplies_by_its_input_is_no_scale(activation, layer, weights):
    x = random(2, 4, 4)
    nodes = [node(activation, "x", "a"), node(layer, "a,w", "y")]
    check_model(make_model(nodes, {"x": x}, ["y"], {"w": random(*weights)}), {"x": x})
