import pytest

from benchmarks.kernels import rows_of


def test_launches_are_summed_and_the_largest_loss_comes_first():
    product = {"name": "matmul", "flops": 8e9, "bytes": 1e9}
    copy = {"name": "copy", "flops": 0, "bytes": 2e9}
    rows = rows_of([product, copy, product], [1.0, 0.9, 1.1], flops=1e10, bandwidth=1e10)
    assert [(row.name, row.calls) for row in rows] == [("copy", 1), ("matmul", 2)]
    assert [row.floor for row in rows] == pytest.approx([0.2, 1.6])
    assert [row.loss for row in rows] == pytest.approx([0.7, 0.5])
