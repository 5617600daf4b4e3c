import pytest


@pytest.fixture(params=["evaluated", pytest.param("compiled", marks=pytest.mark.full)])
def sweep(request, tmp_path):
    """Compares a graph with TensorFlow: by default in the evaluator, in full as native code."""
    from tests.frontends.tensorflow.graphs import compare, evaluated

    if request.param == "evaluated":
        return evaluated
    return lambda *arguments, **keywords: compare(tmp_path, *arguments, **keywords)
