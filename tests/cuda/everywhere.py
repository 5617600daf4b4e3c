"""A pytest plug-in that sends every test's models to the CUDA back end.

`pytest -p tests.cuda.everywhere tests/frontends/onnx/operators` holds it to those tests too.
"""

import pytest

import graphkiln
from tests.cuda.standin import gpu  # noqa: F401


@pytest.fixture(autouse=True)
def _on_the_gpu(gpu):  # noqa: F811
    graphkiln.configure(target="cuda")
    yield
    graphkiln.configure(target=None)
