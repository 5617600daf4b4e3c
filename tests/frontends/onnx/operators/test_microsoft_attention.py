from functools import partial

import numpy as np

from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_rarely_open,
    gives,
    refusals,
    variant,
)
from tests.onnx_models import (
    assert_same,
    check_model,
    declare,
    load,
    random,
    reference,
    run,
)

X, PAST = random(2, 3, 32), random(2, 2, 4, 2, 8)
KEYS, VALUES = random(2, 5, 32), random(2, 5, 16)
COSINES, SINES = random(16, 8), random(16, 8, seed=1)
fused = partial(variant, domain="com.microsoft")
attention = partial(fused, "Attention", X, random(32, 96) / 4, random(96), num_heads=4)
multi_head = partial(fused, "MultiHeadAttention", num_heads=4)


def lengths(*values):
    return np.array(values, np.int32)


def padding(keys, *ends):
    return (np.arange(keys) < np.array(ends)[:, None]).astype(np.int32)


def headed(x, heads=4):
    return x.reshape(*x.shape[:2], heads, -1)


@fixed_and_rarely_open
def test_attention(open_axes):
    masks = [
        None,
        lengths(3, 1),
        lengths(3, 2, 1, 0),
        padding(3, 2, 3),
        padding(3, 0, 1),
        random(2, 3, 3, dtype=bool).astype(np.int32),
    ]
    # Where all keys are hidden, the large filter value rounds the scores.
    check_variants(
        [
            *(attention(mask, atol=2e-3 if k > 3 else 1e-5) for k, mask in enumerate(masks)),
            attention(padding(3, 2, 3), mask_filter_value=-2.0, scale=0.1),
            attention(None, None, random(1, 4, 3, 3), unidirectional=1),
            attention(padding(5, 5, 4), PAST, unidirectional=1, outputs=2),
            fused(
                "Attention",
                X,
                random(32, 40) / 4,
                random(40),
                num_heads=2,
                qkv_hidden_sizes=[16, 16, 8],
            ),
        ],
        open_axes,
    )


@fixed_and_rarely_open
def test_multi_head_attention(open_axes):
    cross, own = (
        partial(multi_head, X, KEYS, VALUES),
        partial(multi_head, X, KEYS[:, :3], KEYS[:, 2:]),
    )
    cached = headed(KEYS).swapaxes(1, 2), headed(KEYS[::-1]).swapaxes(1, 2)
    check_variants(
        [
            cross(),
            cross(random(80), scale=0.1),
            cross(None, lengths(5, 2)),
            cross(None, padding(5, 1, 4), random(2, 4, 3, 5), mask_filter_value=-3.0),
            own(unidirectional=1, outputs=3),
            own(random(96), padding(5, 5, 4), None, *PAST, unidirectional=1, outputs=3),
            own(None, None, random(1, 1, 3, 5), *PAST, outputs=3),
            multi_head(
                X[:, :1],
                KEYS[:, :1],
                KEYS[:, 1:2],
                None,
                None,
                None,
                *PAST,
                unidirectional=1,
                outputs=3,
            ),
            multi_head(X[:, :1], KEYS, VALUES, unidirectional=1),
            multi_head(X, *cached, random(96)),
        ],
        open_axes,
    )


def test_scores_as_an_output():
    model, feeds = multi_head(X, KEYS, VALUES, None, None, random(2, 4, 3, 5), outputs=4).built()
    # ONNX Runtime cannot infer this output's type.
    model.graph.output[3].CopyFrom(declare("y3", random(2, 4, 3, 5)))
    check_model(model, feeds)


def test_packed_operands_mean_the_same():
    operands = X, KEYS[:, :3], KEYS[:, 2:]
    packed, bias = np.stack([headed(x) for x in operands], 3), random(96)
    expected = gives(*multi_head(*operands, bias).expected())
    check_variants(
        [
            multi_head(packed, None, None, bias, oracle=expected),
            multi_head(X, packed[:, :, :, 1:], None, bias, oracle=expected),
        ]
    )


@fixed_and_rarely_open
def test_rotary_embedding(open_axes):
    rotary, positions = partial(fused, "RotaryEmbedding"), np.array([[0, 1, 2], [9, 4, 4]])
    check_variants(
        [
            rotary(X, positions, COSINES, SINES),
            rotary(X, np.array([5]), COSINES, SINES, interleaved=1, scale=2.0),
            rotary(headed(X, 2).swapaxes(1, 2), positions, COSINES, SINES),
            rotary(X, positions, COSINES[:, :2], SINES[:, :2], num_heads=4, rotary_embedding_dim=4),
        ],
        open_axes,
    )


def grouped(queries, ends, *optional, past=None, packed=False, total=None, **keywords):
    """Four heads of 16 features share two key heads. `past` is the length of the cache."""
    batch = len(ends)
    operands = [random(batch, queries, width, seed=k) for k, width in enumerate((64, 32, 32))]
    operands = [np.concatenate(operands, 2), None, None] if packed else operands
    cache = [None if past is None else random(batch, 2, past, 16, seed=k) for k in (3, 4)]
    counts = lengths(*ends) - 1, np.array(total or max(ends), np.int32)
    usual = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return fused("GroupQueryAttention", *operands, *cache, *counts, *optional, **usual | keywords)


@fixed_and_rarely_open
def test_group_query_attention(open_axes):
    tables = COSINES, SINES
    check_variants(
        [
            grouped(4, [4, 4]),
            grouped(4, [4, 2], past=0),
            grouped(4, [4, 4], past=9),
            grouped(1, [6, 3], past=5),
            grouped(1, [6, 3], past=9, packed=True),
            grouped(3, [8], past=5, scale=0.1, softcap=0.5),
            grouped(4, [4, 4], *tables, do_rotary=1, packed=True),
            grouped(1, [6, 3], *tables, past=5, do_rotary=1, rotary_interleaved=1),
            grouped(1, [6, 3], *tables, np.array([[11], [7]]), past=5, do_rotary=1),
            grouped(3, [3, 3], *tables, np.array([[4, 5, 6], [0, 2, 9]]), do_rotary=1),
            grouped(5, [5], local_window_size=2),
            grouped(1, [6, 3], past=5, local_window_size=4),
            grouped(4, [4, 4], causal=0),
            grouped(3, [8], None, None, None, random(1, 4, 3, 8), past=5),
            grouped(3, [3, 3], None, None, None, None, random(4)),
            grouped(1, [6], past=5, smooth_softmax=1),
        ],
        open_axes,
    )


def test_group_query_attention_with_normalised_heads():
    weights = random(16), random(16, seed=1)
    ours = grouped(3, [3], *[None] * 7, *weights, qk_norm_epsilon=0.5)
    by_hand = []
    for x, weight in zip(ours.arguments, weights, strict=False):
        heads = x.reshape(-1, 16)
        by_hand.append(
            (heads / np.sqrt((heads**2).mean(1, keepdims=True) + 0.5) * weight).reshape(x.shape)
        )
    plain = fused("GroupQueryAttention", *by_hand, *ours.arguments[2:7], **ours.keywords)
    assert_same(run(*ours.built()), plain.expected())


def test_decoding_from_one_compilation():
    model, feeds = grouped(3, [3], COSINES, SINES, past=2, do_rotary=1).built(open_axes=True)
    loaded, feeds = load(model), feeds | {"x3": random(1, 2, 0, 16), "x4": random(1, 2, 0, 16)}
    for total in range(4, 7):
        outputs = loaded(feeds)
        assert_same(outputs, reference(model, feeds))
        feeds |= {f"x{k}": random(1, 1, n, seed=total + k) for k, n in enumerate((64, 32, 32))}
        feeds |= {
            "x3": outputs[1],
            "x4": outputs[2],
            "x5": lengths(total - 1),
            "x6": np.array(total, np.int32),
        }


@refusals(
    (attention(do_rotary=1), "'do_rotary' is not supported"),
    (attention(lengths(1, 2, 3)), "3 values does not fit a batch of 2"),
    (attention(np.ones((2, 1, 3, 3), np.int32)), "one to three axes"),
    (attention(num_heads=5), "5 heads must share"),
    (attention(qkv_hidden_sizes=[48, 48]), "must hold 3 values"),
    (multi_head(X, KEYS, VALUES, unidirectional=1), "one for each new key"),
    (multi_head(X, KEYS), "only where they come packed"),
    (multi_head(X, X, X, None, None, None, *PAST, lengths(2)), "'past_sequence_length' is not"),
    (grouped(1, [7], past=5), "out of range"),
    (grouped(1, [-1], past=5, total=6), "out of range"),
    (grouped(1, [1], do_rotary=1), "needs the inputs 'cos_cache'"),
    (grouped(1, [1], k_quant_type="PER_TENSOR"), "'k_quant_type' is not supported"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
