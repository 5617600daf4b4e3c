from functools import partial

import numpy as np
import pytest

from graphkiln.frontends import import_model
from graphkiln.ir.primitives import Attention
from tests.frontends.onnx.variants import (
    check_random_variants,
    check_refused,
    check_variants,
    fixed_and_rarely_open,
    gives,
    in_type,
    other_floats,
    refusals,
    seeds,
    standard,
    variant,
)
from tests.onnx_models import (
    check_model,
    make_model,
    node,
    operator_model,
    random,
    reference,
    run,
)

Q, K, V = random(2, 4, 3, 8), random(2, 4, 5, 8), random(2, 4, 5, 6)
attention = partial(variant, "Attention", opset=25, oracle=standard)
rotary = partial(variant, "RotaryEmbedding", opset=23)


def joined(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def random_attention(generator):
    def sometimes():
        return generator.random() < 0.4

    batch, shared, group, queries, fresh = (int(n) for n in generator.integers(1, 4, 5))
    operands = [
        random(batch, shared * group, queries, 8),
        random(batch, shared, fresh, 8, seed=1),
        random(batch, shared, fresh, 6),
    ]
    keywords = {"is_causal": int(sometimes()), "qk_matmul_output_mode": int(generator.integers(4))}
    if sometimes():
        operands = [joined(x) for x in operands]
        keywords |= {"q_num_heads": shared * group, "kv_num_heads": shared}
    for name, value in {
        "scale": 0.25,
        "softcap": 1.5,
        "left_window_size": 1,
        "right_window_size": 0,
    }.items():
        if sometimes():
            keywords[name] = value
    if "softcap" in keywords:
        # The standard's evaluator caps the scores of mode 0 too, against the standard's text.
        keywords["qk_matmul_output_mode"] = int(generator.integers(1, 4))
    past = int(generator.integers(0, 4)) if sometimes() else None
    cache = (
        [None, None] if past is None else [random(batch, shared, past, n, seed=2) for n in (8, 6)]
    )
    shape = (batch, shared * group, queries, fresh + (past or 0))
    shape = [1 if sometimes() else n for n in shape[generator.integers(3) : 2]] + list(shape[2:])
    mask = random(*shape, dtype=bool if sometimes() else np.float32) if sometimes() else None
    lengths = generator.integers(0, fresh + 1, batch) if past is None and sometimes() else None
    return attention(*operands, mask, *cache, lengths, outputs=4 if sometimes() else 1, **keywords)


@seeds
@fixed_and_rarely_open
def test_random_settings(seed, open_axes):
    check_random_variants(random_attention, seed, open_axes)


@fixed_and_rarely_open
def test_against_onnx_runtime(open_axes):
    same = partial(attention, opset=23, oracle=reference)
    check_variants(
        [
            same(Q, K, V, softcap=1.5, outputs=4),
            same(Q, K[:, :2], V[:, :2], is_causal=1),
            same(Q, K[:, :1], V[:, :1], random(3, 5), scale=0.1),
            same(*map(joined, (Q, K, V)), q_num_heads=4, kv_num_heads=4),
            same(Q, K[:, :, :3], V[:, :, :3], None, K, V, is_causal=1, outputs=3),
        ],
        open_axes,
    )


def test_one_model_serves_every_length():
    inputs = {name: (np.float32, ["batch", heads, "n", 8]) for name, heads in [("q", 4), ("k", 2)]}
    model = make_model([node("Attention", "q,k,k", "y", is_causal=1)], inputs, ["y"], opset=23)
    check_model(model, *({"q": random(2, 4, n, 8), "k": random(2, 2, n, 8)} for n in (1, 5, 70)))


def test_edges():
    hidden = np.array([[True] * 5, [False] * 5, [True, False] * 2 + [True]])
    check_variants(
        [
            attention(Q, K, V, hidden),
            attention(Q, K, V, np.where(hidden, 0, -np.inf).astype(np.float32)),
            attention(Q, K, V, random(3, 4)),
            attention(Q * 100, K * 100, V, softmax_precision=11),
            attention(Q[:, :, :0], K, V, oracle=gives(random(2, 4, 0, 6))),
            attention(
                Q, K[:, :, :0], V[:, :, :0], oracle=gives(np.zeros((2, 4, 3, 6), np.float32))
            ),
        ]
    )


def test_shared_keys_are_not_copied():
    model, _ = attention(Q, K[:, :2], V[:, :2]).built()
    graph = import_model(model).graph
    (op,) = (x.op for x in graph.tensors() if isinstance(x.op, Attention))
    assert [op.key, op.value] == graph.inputs[1:]


@fixed_and_rarely_open
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved, open_axes):
    turn = partial(rotary, interleaved=interleaved)
    positions = np.array([[0, 1, 2], [8, 3, 3]])
    check_variants(
        [
            turn(Q, random(9, 4), random(9, 4, seed=1), positions),
            turn(Q, random(2, 3, 4), random(2, 3, 4, seed=1)),
            turn(Q, random(9, 2), random(9, 2, seed=1), positions, rotary_embedding_dim=4),
            turn(joined(Q), random(9, 4), random(9, 4, seed=1), positions, num_heads=4),
        ],
        open_axes,
    )


@other_floats
def test_other_float_types_round_once(dtype):
    variants = [
        attention(Q, K, V, random(3, 5), is_causal=1, scale=0.25),
        rotary(Q, random(2, 3, 4), random(2, 3, 4, seed=1)),
    ]
    check_variants(in_type(dtype, each) for each in variants)


@refusals(
    (attention(*map(joined, (Q, K, V))), "'q_num_heads'"),
    (attention(*map(joined, (Q, K, V)), q_num_heads=5, kv_num_heads=5), "5 heads must share"),
    (attention(Q, K[:, :3], V[:, :3]), "equal groups"),
    (attention(Q, K, V[:, :, :4]), "as many keys as values"),
    (attention(Q, K, V, random(3, 6)), "the mask is longer"),
    (attention(Q, K, V, random(2, 5)), "broadcast"),
    (attention(Q, K, V, None, K), "must be given together"),
    (attention(Q, K, V, outputs=4, qk_matmul_output_mode=4), "from 0 to 3"),
    (rotary(Q, random(9, 3), random(9, 3), np.zeros((2, 3), int)), "one angle for each pair"),
    (rotary(Q, random(9, 4), random(9, 4), np.full((2, 3), 9)), "out of range"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)


def test_a_causal_mask_does_not_turn_an_infinite_query_into_zeros():
    q, k = random(1, 2, 4, 8), np.abs(random(1, 2, 4, 8, seed=1))
    q[0, 1, 2, 0] = -np.inf
    (found,) = run(*operator_model("Attention", q, k, k, is_causal=1, opset=23))
    assert np.argwhere(np.isnan(found).all(-1)).tolist() == [[0, 1, 2]]
