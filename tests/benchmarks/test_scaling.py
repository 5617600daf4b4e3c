import pytest

from benchmarks import scaling
from tests.onnx_models import check_model, random


@pytest.mark.parametrize("name", scaling.GRAPHS)
def test_each_graph_runs_as_onnx_runtime_does(name):
    model = scaling.GRAPHS[name][0](3)
    model.ir_version = 10
    shapes = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    check_model(model, {x: random(*(n.dim_value or 2 for n in dims)) for x, dims in shapes.items()})
