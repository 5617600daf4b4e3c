from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import graphkiln
from tests.frontends.onnx.variants import check_variants, variant
from tests.onnx_models import operator_model, random, reference, run

DOMAIN = "com.microsoft"
quantized = partial(variant, domain=DOMAIN)


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def scaled(scale, zero, dtype=np.uint8):
    return np.float32(scale), dtype(zero)


IMAGE = (codes(2, 6, 9, 7), *scaled(0.031, 120))
OTHER = (codes(2, 6, 9, 7, seed=1), *scaled(0.017, 99))
SIGNED = (codes(2, 6, 9, 7, dtype=np.int8), *scaled(0.031, -7, np.int8))
RESULT = scaled(0.043, 131)
LEFT, RIGHT = (codes(5, 40), *scaled(0.02, 128)), (codes(40, 19), *scaled(0.01, 125))
CASES = [
    ("QLinearAdd", (*IMAGE, codes(7), *OTHER[1:], *RESULT), {}),
    ("QLinearMul", (*IMAGE, *OTHER, *RESULT), {}),
    ("QLinearWhere", (random(9, 7) > 0, *IMAGE, *OTHER, *RESULT), {}),
    ("QLinearSigmoid", (*SIGNED, *scaled(1 / 255, -128, np.int8)), {}),
    ("QLinearLeakyRelu", (*IMAGE, *RESULT), {"alpha": 0.2}),
    ("QLinearSoftmax", (*IMAGE, *scaled(1 / 256, 0)), {"axis": 2}),
    ("QLinearConcat", (*RESULT, *IMAGE, *OTHER), {"axis": 1}),
    ("QLinearGlobalAveragePool", (*IMAGE, *scaled(0.007, 100)), {"channels_last": 1}),
    ("QLinearAveragePool", (*IMAGE, *RESULT), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    (
        "QGemm",
        (*LEFT, *RIGHT, random(19, dtype=np.int32) * 500, *scaled(0.11, 128)),
        {"alpha": 0.7},
    ),
]


@pytest.mark.parametrize(("operator", "arguments", "keywords"), CASES, ids=[x[0] for x in CASES])
def test_codes_differ_from_onnx_runtimes_only_at_ties(operator, arguments, keywords):
    scalars = [k for k, x in enumerate(arguments) if x.ndim == 0]
    model, feeds = operator_model(operator, *arguments, constant=scalars, domain=DOMAIN, **keywords)
    if operator == "QLinearSoftmax":
        model.graph.node[0].attribute.add(name="opset", type="INT", i=13)
    (found,), (expected,) = run(model, feeds), reference(model, feeds)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    difference = np.abs(found.astype(int) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_products_with_float_results():
    per_column = (np.abs(random(19)) / 50, codes(19))
    check_variants(
        [
            quantized("QGemm", *LEFT, codes(19, 40), *per_column, transB=1),
            quantized(
                "MatMulIntegerToFloat", LEFT[0], RIGHT[0], LEFT[1], RIGHT[1], LEFT[2], RIGHT[2]
            ),
            quantized("DynamicQuantizeMatMul", random(2, 3, 40), RIGHT[0], *per_column, random(19)),
            quantized("DequantizeLinear", *IMAGE),
        ]
    )


def test_layers_of_a_quantised_encoder():
    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    tables = [codes(n, 16) for n in (12, 7, 2)] + [codes(16), codes(16, seed=1)]
    coding = [np.float32(k / 200) for k in range(1, 6)] + [np.uint8(k) for k in range(126, 131)]
    # Without VNNI, ONNX Runtime's products by signed weights saturate unless those have 7 bits.
    projection = (codes(2, 5, 16), codes(16, 48, dtype=np.int8) >> 1, random(48), np.float32(0.01))
    per_column = (np.abs(random(48)) / 200, np.int32([5, 3]), np.uint8(120), np.zeros(48, np.int8))
    check_variants(
        [
            quantized(
                "QEmbedLayerNormalization", ids, ids % 2, *tables, ids * 0 + 1, *coding, outputs=2
            ),
            quantized("QAttention", *projection, *per_column, num_heads=2, constant=[1, 4, 7]),
            quantized("QAttention", *projection, np.float32(0.004), num_heads=4, unidirectional=1),
        ]
    )


def test_gathering_from_blocks():
    rows, scales = np.array([[3, 0], [-1, 3]]), random(6, 3)
    nibbles = (codes(6, 48) % 16).astype(ml_dtypes.uint4)
    cases = [
        (codes(6, 24), None, 4),
        (codes(6, 24), codes(6, 2), 4),
        (codes(6, 48), codes(6, 3), 8),
        (nibbles, nibbles[:, :3], 4),
        ((codes(6, 48) % 16).astype(ml_dtypes.int4), None, 4),
    ]
    check_variants(
        [
            quantized(
                "GatherBlockQuantized",
                table,
                rows,
                scales,
                zeros,
                constant=[0, 2, 3],
                block_size=16,
                bits=bits,
            )
            for table, zeros, bits in cases
        ]
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm_is_no_further_from_floats_than_onnx_runtimes(tmp_path, per_channel):
    arguments = (random(7, 2, 24), random(2, 64, 24) / 4, random(2, 64, 16) / 4, random(2, 128))
    source, feeds = operator_model(
        "LSTM", *arguments, constant=[1, 2, 3], hidden_size=16, direction="bidirectional"
    )
    quantize_dynamic(source, tmp_path / "lstm.onnx", per_channel=per_channel)
    model = onnx.load(tmp_path / "lstm.onnx")
    assert "DynamicQuantizeLSTM" in {each.op_type for each in model.graph.node}
    exact, theirs, ours = reference(source, feeds), reference(model, feeds), run(model, feeds)
    assert np.linalg.norm(ours[0] - exact[0]) <= np.linalg.norm(theirs[0] - exact[0])


def block_product(bits, zeros, depth=72, **changes):
    blocks = -(-depth // 32)
    zero_points = {
        None: None,
        "packed": codes(10, -(-blocks * bits // 8)),
        "float": random(10, blocks) + 4,
    }[zeros]
    scales = random(10, blocks) / (1 << bits)
    arguments = (
        random(2, 3, depth),
        codes(10, blocks, 4 * bits),
        scales,
        zero_points,
        None,
        random(10),
    )
    settings = {"K": depth, "N": 10, "bits": bits, "block_size": 32, **changes}
    return quantized("MatMulNBits", *arguments, constant=[1, 2, 3, 5], **settings)


def test_products_with_blocks_of_few_bits():
    cases = [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, "packed")]
    check_variants([block_product(*case) for case in cases])


def test_blocks_that_do_not_fit_are_refused():
    with pytest.raises(graphkiln.FormatError, match="its weights have the shape"):
        graphkiln.compile(block_product(4, None, N=11).built()[0])
