import numpy as np
import pytest

from graphkiln.frontends import import_model
from graphkiln.ir.primitives import Matmul
from tests.frontends.onnx.variants import (
    SPECIAL,
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    in_type,
    other_floats,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import (
    operator_model,
    random,
)

SHAPES = [
    ((5, 7), (7, 3)),
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((2, 5, 7), (7, 3)),
    ((5, 7), (2, 7, 3)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((2, 5, 7), (1, 1, 7, 3)),
    ((1, 5, 7), (1, 7, 3)),
    ((5, 0), (0, 3)),
    ((0, 7), (7, 3)),
    ((5, 7), (7, 0)),
    ((0, 5, 7), (0, 7, 3)),
    ((5, 1), (1, 1)),
]
EQUATIONS = {
    "ij,jk->ik": [(3, 4), (4, 5)],
    "ij,jk": [(3, 4), (4, 5)],
    "ba": [(3, 4)],
    "Ba,aA": [(3, 4), (4, 5)],
    "ii": [(4, 4)],
    "...ii ->...i": [(2, 4, 4)],
    "ij->": [(3, 4)],
    "i,i": [(5,), (5,)],
    "i,j->ji": [(3,), (4,)],
    ",i->i": [(), (4,)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bqc,bchw->bqhw": [(2, 3, 4), (2, 4, 5, 6)],
    "abcd,dbe->eca": [(2, 3, 4, 5), (5, 3, 6)],
    "...ij,...jk->...ik": [(2, 1, 3, 4), (5, 4, 6)],
    "ij,jk,kl->il": [(2, 3), (3, 4), (4, 5)],
    "bi,bj,bk->b": [(2, 3), (2, 4), (2, 5)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "ij,jk->ki": [(3, 0), (0, 5)],
}


@fixed_and_open
@pytest.mark.parametrize("constant", [(), (1,)], ids=["input", "weights"])
def test_matmul(constant, open_axes):
    pairs = [(random(*left), random(*right, seed=1)) for left, right in SHAPES]
    check_variants(
        (variant("MatMul", a, b, constant=constant, oracle=gives(a @ b)) for a, b in pairs),
        open_axes,
    )


def test_integer_products_are_exact_and_wrap():
    variants = []
    for dtype in (np.int32, np.int64, np.uint32, np.uint64):
        a, b = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 5, 5), dtype)
        variants += [
            variant("MatMul", a, b, oracle=gives(a @ b)),
            variant("Gemm", a, b, a, alpha=2.0, beta=3.0, oracle=gives(2 * (a @ b) + 3 * a)),
            variant("Einsum", a, b, equation="ij,kj", oracle=gives(a @ b.T)),
        ]
    check_variants(variants)


def test_nan_and_infinity():
    a = np.stack([SPECIAL, np.ones_like(SPECIAL)], 1)
    check_variants([variant("MatMul", a, a.T.copy(), oracle=standard)])


@fixed_and_open
def test_gemm(open_axes):
    a, b = random(5, 7), random(7, 3)
    check_variants(
        [
            *(
                variant("Gemm", a.T if i else a, b.T if j else b, transA=i, transB=j, alpha=0.5)
                for i in (0, 1)
                for j in (0, 1)
            ),
            *(
                variant("Gemm", a, b, random(*shape), beta=-2.0)
                for shape in [(), (1,), (3,), (5, 1), (5, 3)]
            ),
            variant("Gemm", a, b, np.float32(np.nan), beta=0.0),
            variant("Gemm", a[:, :0], b[:0], random(3), oracle=standard),
            variant("Gemm", a, b.T, random(3), transB=1, constant=(1, 2), opset=7),
        ],
        open_axes,
    )


@fixed_and_open
def test_einsum(open_axes):
    variants = []
    for equation, shapes in EQUATIONS.items():
        operands = [random(*shape, seed=k) for k, shape in enumerate(shapes)]
        variants.append(
            variant(
                "Einsum", *operands, equation=equation, oracle=gives(np.einsum(equation, *operands))
            )
        )
    check_variants(variants, open_axes)


def test_einsum_contracts_with_the_matrix_primitive():
    model, _ = operator_model(
        "Einsum", random(2, 3, 4), random(2, 4, 5, 6), equation="bqc,bchw->bqhw"
    )
    assert any(isinstance(x.op, Matmul) for x in import_model(model).graph.tensors())


@other_floats
def test_other_float_types_round_once(dtype):
    a, b = random(5, 70), random(70, 3)
    variants = [
        variant("MatMul", a, b),
        variant("Gemm", a, b, random(3), alpha=0.5),
        variant("Einsum", a, b, equation="ij,jk->k"),
    ]
    check_variants(in_type(dtype, each) for each in variants)


@refusals(
    (variant("MatMul", random(2, 3), random(4, 2)), "inner sizes must agree"),
    (variant("MatMul", random(2, 3), random(4, 2), open_axes=True), "inner sizes must agree"),
    (variant("MatMul", random(), random(2)), "a scalar"),
    (variant("MatMul", random(2, dtype=np.float16), random(2)), "different types"),
    (variant("Gemm", random(1, 3), random(3, 2), random(4, 2)), "broadcast"),
    (variant("Gemm", np.eye(2, dtype=int), np.eye(2, dtype=int), alpha=0.5), "whole numbers"),
    (variant("Einsum", random(2, 3), equation="ijk"), "does not fit operands"),
    (variant("Einsum", random(2, 3), equation="ij->ii"), "does not fit operands"),
    (variant("Einsum", random(2, 3), equation="i?->i"), "does not fit operands"),
    (variant("Einsum", random(2, 3), equation="ii"), "the axes named 'i' must agree"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
