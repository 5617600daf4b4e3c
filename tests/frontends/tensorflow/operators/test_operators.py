"""Each test holds a family of operators against TensorFlow, in one compilation."""

import itertools

import numpy as np

from graphkiln.frontends import import_model
from graphkiln.ir.eval.evaluator import evaluate
from tests.frontends.tensorflow.graphs import (
    assert_close,
    build,
    compare,
    evaluated,
    integers,
    normal,
    random_boxes,
    tf,
    v1,
)

raw = tf.raw_ops


def test_elementwise(sweep):
    unary = """Abs Sign IsNan IsInf IsFinite Ceil Floor Round Rint Sqrt Rsqrt Square Erf Erfc Exp
        Expm1 Log Log1p Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Neg
        Reciprocal Inv ZerosLike OnesLike"""
    binary = """Add AddV2 Sub Mul Div RealDiv Maximum Minimum Equal NotEqual Less LessEqual Greater
        GreaterEqual Pow SquaredDifference FloorDiv FloorMod Mod TruncateMod TruncateDiv DivNoNan
        MulNoNan Xdivy Xlogy Xlog1py Atan2"""
    whole = """Div FloorDiv FloorMod TruncateDiv TruncateMod BitwiseAnd BitwiseOr BitwiseXor"""

    def graph(x, y, i, j):
        activations = ("Relu", "Relu6", "Elu", "Selu", "Softsign", "Softplus", "LeakyRelu")
        return {
            **{name: getattr(raw, name)(x=x) for name in unary.split()},
            **{name: getattr(raw, name)(x=x, y=y) for name in binary.split()},
            **{f"{name}_int": getattr(raw, name)(x=i, y=j) for name in whole.split()},
            **{name: getattr(raw, name)(features=x * 3) for name in activations},
            "bits": [raw.LeftShift(x=i, y=j * 9), raw.RightShift(x=i, y=j * 9), ~i],
            "logic": [(x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0)],
            "select": [tf.where(x > 0, x, y), v1.where(x[:, 0] > 0, x, -x)],
            "clip": raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25),
            "casts": [tf.cast(x * 9, t) for t in (tf.int32, tf.bool, tf.float16, tf.float64)],
            "bitcast": tf.bitcast(x, tf.int32),
            "bias": [tf.nn.bias_add(x, y), tf.nn.bias_add(x[..., None], y, "NCHW")],
            "others": [tf.add_n([x, x * 2, -x]), raw.ApproximateEqual(x=x, y=x + y * 1e-5)],
            "bucketize": raw.Bucketize(input=x, boundaries=[-1, 0, 0.5]),
            "composed": [tf.nn.gelu(x), tf.nn.silu(x), tf.nn.l2_normalize(x, 1)],
        }

    x, y = normal(4, 6), normal(6)
    x[0, :4], y[:2] = (0, 0, 2.5, -0.5), (0, -1)
    j = np.int32([1, -2, 3, -4, 5, 7])
    sweep(graph, {"x": x, "y": y, "i": integers(-20, 20, 4, 6), "j": j})


def test_integers_at_the_ends_of_their_ranges(sweep):
    def graph(x, small, large, targets, lengths):
        return {
            "quotients": [n // d for n in (small, large) for d in (3, -3)],
            "rolled": [tf.roll(x, shift, 0) for shift in (-(2**31), large[0], large[1])],
            "in_top": tf.math.in_top_k(targets, x, 4),
            "rest": tf.split(x, lengths, 1, num=2),
        }

    feeds = {"x": normal(3, 4), "small": np.int8([-128, 127]), "targets": np.int32([-1, 4, 3])}
    sweep(graph, feeds | {"large": np.int32([-(2**31), 2**31 - 1]), "lengths": np.int32([1, -1])})


def test_a_range_of_floats_has_tensorflows_length(sweep):
    def graph(start, limit, delta):
        return {"open": tf.range(start, limit, delta), "fixed": tf.range(0, 0.3, 0.1)}

    tenths = itertools.product((0, 1, 7), range(1, 8), (1, -3))
    bounds = (np.float32([a / 10, (a + n * step) / 10, step / 10]) for a, n, step in tenths)
    sweep(graph, *(dict(zip(("start", "limit", "delta"), x, strict=True)) for x in bounds))


def test_views(sweep):
    def graph(x):
        pads, shape = [[0, 0], [1, 2], [3, 0], [0, 1]], tf.shape(x)
        return {
            "shapes": [shape, raw.Size(input=x), raw.Rank(input=x), *tf.shape_n([x, x[0]])],
            "reshape": [tf.reshape(x, [shape[0], -1]), tf.reshape(x, [-1, shape[1] * 2])],
            "axes": [tf.expand_dims(x, -2), tf.squeeze(x[:, :1], 1), tf.transpose(x, [3, 0, 2, 1])],
            "stretch": [tf.broadcast_to(x[:, :1], shape), tf.tile(x, [2, 1, 3, 1])],
            "broadcast": tf.broadcast_dynamic_shape(shape, [1, 8]),
            "join": [
                tf.concat([x, -x], -2),
                tf.stack([x, -x], 2),
                raw.Concat(concat_dim=1, values=[x, x]),
            ],
            "part": [tf.unstack(x, axis=1), tf.split(x, 2, -1), tf.split(x, [1, -1, 2], 2)],
            "reverse": [tf.reverse(x, [0, -1]), tf.roll(x, [1, -8], [0, 2])],
            "pad": [tf.pad(x, pads, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
            "pad_with": tf.pad(x, pads, constant_values=1.5),
            "depth": [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)],
            "to_batch": tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]]),
            "to_space": tf.batch_to_space(tf.tile(x, [6, 1, 1, 1]), [2, 3], [[1, 0], [2, 3]]),
            "squares": v1.batch_to_space(v1.space_to_batch(x, [[0, 0]] * 2, 2), [[1, 0]] * 2, 2),
            "slice": tf.slice(x, [1, 0, 2, 3], [-1, 2, -1, 4]),
            "fill": [tf.fill(shape[:2], x[0, 0, 0, 0]), tf.range(1, shape[0] * 3, 2)],
            "spaced": [raw.LinSpace(start=1.0, stop=2.0, num=shape[0]), tf.range(0.5, 3, 0.7)],
            "band": [tf.linalg.band_part(x, 1, -1), tf.linalg.band_part(x, -1, 0)],
            "diagonal": [
                f(k)
                for k in (0, 1, -2)
                for f in (
                    lambda k: tf.linalg.diag(x[0], k=k),
                    lambda k: tf.linalg.diag_part(x, k=k),
                    lambda k: tf.linalg.set_diag(x, -tf.linalg.diag_part(x, k=k), k=k),
                )
            ],
            "eye": [
                tf.eye(shape[0], 4),
                tf.linalg.tensor_diag_part(tf.linalg.tensor_diag(x[0, 0])),
            ],
            "dot": tf.tensordot(x, normal(6, 5), [[2], [0]]),
        }

    sweep(graph, {"x": normal(2, 4, 6, 8)}, {"x": normal(3, 4, 6, 8)}, open_axes={"x": [0]})


def test_strided_slice_agrees_for_every_mask(sweep):
    bounds = (None, -9, -2, 0, 3, 9)
    ranges = [slice(*x) for x in itertools.product(bounds, bounds, (1, 2, -1, -3))]
    s = np.s_
    mixed = (s[1], s[-1, ..., 2], s[..., None], s[None, 1:, ..., None, ::-1], s[:, None, -2, 1:3])

    def graph(x, n):
        return {
            "ranges": tf.concat([x[at, 0, 0] for at in ranges], 0),
            "mixed": [x[at] for at in (*mixed, s[1, 2, 3, ...], s[..., 0, None, :])],
            "from_data": [x[n], x[:n], x[n::-1, n], x[:, n : n + 2], x[-n:]],
            "update": raw.TensorStridedSliceUpdate(
                input=x,
                begin=[0, 1],
                end=[0, 2],
                strides=[2, 1],
                value=x[::2, 0],
                end_mask=1,
                shrink_axis_mask=2,
            ),
        }

    runs = ({"x": normal(length, 3, 4), "n": np.int32(n)} for length, n in ((5, 2), (2, -1)))
    sweep(graph, *runs, open_axes={"x": [0]})


def test_indexing(sweep):
    def graph(x, i, ids):
        rows, pairs = tf.constant([[4], [0]]), tf.transpose(i[:2])
        ordered, segments = tf.constant([0, 0, 2, 2, 3]), ("sum", "prod", "max", "min", "mean")
        changes = ("update", "add", "sub", "max", "min")
        return {
            "gather": [tf.gather(x, i, axis=1), tf.gather(x, i, batch_dims=1)],
            "batched": [tf.gather(x, i, axis=2, batch_dims=1), tf.gather_nd(x, pairs)],
            "one_hot": [tf.one_hot(ids, 3), tf.one_hot(i, 4, 5, -1, axis=1)],
            "change": [getattr(tf, f"tensor_scatter_nd_{f}")(x, rows, -x[1:3]) for f in changes],
            "scatter": tf.scatter_nd(pairs, x[0, :2], [3, 3, 4]),
            "dense": raw.SparseToDense(
                sparse_indices=[[0, 1], [1, 2]],
                output_shape=[2, 3],
                sparse_values=x[0, 0, :2],
                default_value=7.0,
            ),
            "where": [tf.where(x > 0.5), tf.boolean_mask(x, ids > 0)],
            "partition": tf.dynamic_partition(x, tf.abs(ids), 4),
            "stitch": tf.dynamic_stitch([[0, 3], [[1], [2]]], [x[:2], x[2:4, None]]),
            "unsorted": [getattr(tf.math, f"unsorted_segment_{f}")(x, ids, 5) for f in segments],
            "sorted": [getattr(tf.math, f"segment_{f}")(x, ordered) for f in segments],
            "bags": [
                f(x, i[:, 0], ordered, num_segments=count)
                for f in (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
                for count in (None, 6)
            ],
            "count": [tf.math.bincount(i), tf.math.bincount(i, axis=-1, binary_output=True)],
            "sets": [tf.unique_with_counts(ids), v1.setdiff1d(ids, [2]), tf.unique(i[:, 0])],
            "inverse": tf.math.invert_permutation(tf.argsort(x[:, 0, 0])),
            "sequence": [tf.reverse_sequence(x, i[:, 0], 1), tf.sequence_mask(i)],
            "search": [tf.searchsorted(tf.sort(x[0]), x[1], side) for side in ("left", "right")],
            "repeat": tf.repeat(x, i[:, 1], axis=0),
        }

    ids = np.int32([2, -1, 0, 2, 3])
    sweep(graph, {"x": normal(5, 3, 4), "i": integers(0, 3, 5, 2), "ids": ids})


def test_reductions_and_products(sweep):
    def graph(x, y):
        kinds = ("sum", "mean", "prod", "max", "min", "euclidean_norm", "logsumexp", "variance")
        labels = tf.constant([1, 0, 4, 2])
        return {
            **{
                kind: [f(x), f(x, [0, -1], keepdims=True), f(x, [])]
                for kind in kinds
                for f in [getattr(tf.math, f"reduce_{kind}")]
            },
            "truth": [tf.reduce_any(x > 1, 1), tf.reduce_all(x > -1, 2)],
            "positions": [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32)],
            "running": [tf.cumsum(x, 1, True, True), tf.math.cumprod(x, -1), tf.nn.l2_loss(x)],
            "softmax": [tf.nn.softmax(x), tf.nn.softmax(x, 1), tf.nn.log_softmax(x)],
            "losses": [
                raw.SparseSoftmaxCrossEntropyWithLogits(features=x[0], labels=labels),
                raw.SoftmaxCrossEntropyWithLogits(features=x[0], labels=tf.nn.softmax(x[1])),
            ],
            "top": [
                tf.math.top_k(x, 3),
                raw.NthElement(input=x, n=1),
                tf.math.in_top_k(labels, x[0], 2),
            ],
            "matmul": [tf.matmul(x[0], y, transpose_b=True), tf.matmul(y, y, transpose_a=True)],
            "batched": [tf.matmul(x, y, adjoint_b=True), tf.einsum("bij,kj->bki", x, y)],
            "determinant": tf.linalg.det(x[..., :4]),
        }

    sweep(graph, {"x": normal(3, 4, 5), "y": normal(6, 5)})


def test_convolutions(sweep):
    explicit = [[0, 0], [1, 2], [0, 1], [0, 0]]

    def graph(x):
        found = {}
        for k, (padding, stride, rate) in enumerate(
            itertools.product(("SAME", "VALID", explicit), (1, 2), (1, 2))
        ):
            if stride == 1 or rate == 1:
                y = tf.nn.conv2d(x, normal(3, 2, 4, 5), stride, padding, dilations=rate)
                found[f"conv{k}"] = y
            if rate == 1:
                found[f"back{k}"] = tf.nn.conv2d_transpose(
                    y, normal(3, 2, 4, 5), tf.shape(x), stride, padding
                )
                strides = [1, stride, stride, 1]
                found[f"depthwise{k}"] = tf.nn.depthwise_conv2d(
                    x, normal(3, 3, 4, 2), strides, padding
                )
        cube = tf.stack([x, -x, x * x], 1)
        return found | {
            # With more than one image, TensorFlow's kernel differs from the operators it fuses.
            "fused": raw.FusedResizeAndPadConv2D(
                input=x[:1],
                size=[9, 5],
                paddings=explicit,
                filter=normal(3, 3, 4, 2),
                mode="REFLECT",
                strides=[1] * 4,
                padding="VALID",
            ),
            "grouped": tf.nn.conv2d(x, normal(3, 3, 2, 6), 1, "SAME"),
            "atrous": tf.nn.depthwise_conv2d(
                x, normal(3, 3, 4, 1), [1] * 4, "SAME", dilations=[2, 2]
            ),
            "line": tf.nn.conv1d(x[:, 0], normal(3, 4, 2), 2, "SAME"),
            "cube": tf.nn.conv3d(cube, normal(2, 3, 2, 4, 3), [1, 1, 2, 1, 1], "SAME"),
            "cube_back": tf.nn.conv3d_transpose(
                cube, normal(2, 3, 2, 3, 4), tf.shape(cube) * [1, 2, 2, 2, 0] + [0, 0, 0, 0, 3], 2
            ),
            "patches": tf.image.extract_patches(
                x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"
            ),
            "dilation": tf.nn.dilation2d(x, normal(2, 3, 4), [1, 2, 1, 1], "SAME", "NHWC", [1] * 4),
        }

    runs = ({"x": normal(2, 7, 8, 4)}, {"x": normal(1, 10, 8, 4)})
    sweep(graph, *runs, open_axes={"x": [0, 1]}, tolerance=1e-4)


def test_pooling_and_norms(sweep):
    def graph(x):
        vectors = (normal(4), normal(4, seed=1), normal(4, seed=2), normal(4, seed=3) ** 2)
        cube = tf.stack([x, -x, x * x], 1)
        return {
            **{
                f"{pool.__name__}_{padding}": [
                    pool(x, (3, 2), 2, padding),
                    pool(cube, 2, 2, padding),
                ]
                for pool in (tf.nn.max_pool, tf.nn.avg_pool)
                for padding in ("SAME", "VALID")
            },
            "explicit": tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]),
            "channels": tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
            "inputs": raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME"),
            "argmax": [
                tf.nn.max_pool_with_argmax(x, 3, 2, "SAME", include_batch_in_index=whole)
                for whole in (False, True)
            ],
            "inference": v1.nn.fused_batch_norm(x, *vectors, is_training=False)[0],
            "own_statistics": v1.nn.fused_batch_norm(x, *vectors[:2]),
            "moving": v1.nn.fused_batch_norm(x, *vectors, exponential_avg_factor=0.25),
            "local": tf.nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75),
        }

    sweep(graph, {"x": normal(2, 7, 8, 4)}, {"x": normal(1, 6, 8, 4)}, open_axes={"x": [0, 1]})


def test_channels_first_is_channels_last_transposed():
    """TensorFlow's CPU kernels lack most of this format, so the other one is the reference."""

    def layers(x, form):
        window = [1, 2, 1, 1] if form == "NHWC" else [1, 1, 2, 1]
        return [
            tf.nn.conv2d(x, normal(3, 2, 4, 5), window, "SAME", form),
            raw.DepthwiseConv2dNative(
                input=x,
                filter=normal(3, 3, 4, 2),
                strides=[1] * 4,
                padding="SAME",
                data_format=form,
            ),
            tf.nn.conv2d_transpose(
                x, normal(3, 3, 4, 4), tf.shape(x) * window, window, "SAME", form
            ),
            tf.nn.max_pool2d(x, 3, window, "SAME", form),
            tf.nn.avg_pool2d(x, 3, window, "SAME", form),
            v1.nn.fused_batch_norm(x, normal(4), normal(4, seed=1), data_format=form)[0],
            tf.nn.depth_to_space(x, 2, form),
            tf.nn.space_to_depth(x, 2, form),
        ]

    def turned(x):
        results = layers(tf.transpose(x, [0, 3, 1, 2]), "NCHW")
        return {"y": [tf.transpose(y, [0, 2, 3, 1]) for y in results]}

    feeds = {"x": normal(2, 6, 8, 4)}
    expected = build(lambda x: {"y": layers(x, "NHWC")}, feeds).expected(feeds)
    model = import_model(build(turned, feeds).graph, outputs=list(expected))
    assert_close(dict(zip(expected, evaluate(model.graph, [feeds["x"]]), strict=True)), expected)


def test_images(sweep):
    def graph(x, boxes):
        found = {}
        for size, (corners, centres) in itertools.product(
            ([14, 20], [3, 7], [1, 13]), ((False, False), (True, False), (False, True))
        ):
            found[f"resize{size[0]}{corners}{centres}"] = [
                resize(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
                for resize in (raw.ResizeNearestNeighbor, raw.ResizeBilinear, raw.ResizeBicubic)
            ] + [raw.ResizeArea(images=x, size=size, align_corners=corners)]
        for kernel in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic", "bicubic", "bilinear"):
            found[kernel] = tf.image.resize(x, [3, 13], kernel, antialias=True)
        colours = tf.sigmoid(x)
        return found | {
            "shifted": raw.ScaleAndTranslate(
                images=x, size=[6, 6], scale=[0.7, 1.3], translation=[1.2, -2], kernel_type="box"
            ),
            "bytes": tf.image.resize(tf.cast(colours * 255, tf.uint8), [4, 4]) / 255,
            "open": tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"),
            "crops": [
                tf.image.crop_and_resize(x, boxes, [1, 0, 1, 1], size, method, 0.5)
                for size in ([3, 4], [1, 2])
                for method in ("bilinear", "nearest")
            ],
            "colour": [tf.image.rgb_to_hsv(colours), tf.image.hsv_to_rgb(colours)],
            "adjusted": [
                adjust(colours, 0.3)
                for adjust in (
                    tf.image.adjust_contrast,
                    tf.image.adjust_hue,
                    tf.image.adjust_saturation,
                )
            ],
        }

    runs = ({"x": normal(2, n, 10, 3), "boxes": random_boxes(4) * 1.3 - 0.1} for n in (7, 9))
    sweep(graph, *runs, open_axes={"x": [1]})


def test_suppression_in_native_code(tmp_path):
    def graph(boxes, scores):
        first, own = boxes[0, :, 0], scores[0, :, 0]
        common = {"boxes": first, "scores": own, "max_output_size": 12, "iou_threshold": 0.3}
        cut = common | {"score_threshold": 0.1}
        return {
            "plain": [raw.NonMaxSuppression(**common), raw.NonMaxSuppressionV3(**cut)],
            "padded": raw.NonMaxSuppressionV4(**cut, pad_to_max_output_size=True),
            "soft": [raw.NonMaxSuppressionV5(**cut, soft_nms_sigma=x) for x in (0.0, 0.4)],
            "shared": tf.image.combined_non_max_suppression(
                boxes[:, :, :1], scores, 4, 9, 0.4, 0.2
            ),
            "own": tf.image.combined_non_max_suppression(
                boxes, scores, 3, 20, 0.4, 0.9, True, False
            ),
        }

    runs = ({"boxes": random_boxes(2, n, 3), "scores": normal(2, n, 3)} for n in (40, 2))
    compare(tmp_path, graph, *runs, open_axes={"boxes": [1], "scores": [1]})


def test_audio(sweep):
    def graph(x):
        spectrum = tf.signal.stft(x, 24, 10, 32, pad_end=True)
        whole = tf.complex(x[:, :12], x[:, 12:24])
        mels = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(5, 17, 8000)
        power = raw.AudioSpectrogram(
            input=tf.transpose(x), window_size=60, stride=7, magnitude_squared=True
        )
        results = [
            spectrum * tf.math.conj(spectrum[:1]) / (spectrum - 9 - 2j),
            tf.exp(-tf.reduce_mean(whole, 0)),
            *(f(whole) for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d)),
            tf.signal.rfft2d(x, [4, 10]),
        ]
        return {
            "complex": [(tf.math.real(y), tf.math.imag(y)) for y in results],
            "angle": tf.math.angle(whole),
            "inverse": [tf.signal.inverse_stft(spectrum, 24, 10, 32), tf.signal.irfft2d(whole)],
            "cepstrum": tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mels + 1e-3)),
            "commands": [
                power,
                raw.Mfcc(spectrogram=power, sample_rate=8000, filterbank_channel_count=14),
            ],
        }

    runs = ({"x": normal(2, n)} for n in (80, 93))
    sweep(graph, *runs, open_axes={"x": [1]}, tolerance=1e-4)


def test_fused_recurrent_cells(sweep):
    def graph(x, h, steps):
        vectors = {name: normal(4, seed=k) for k, name in enumerate(("wci", "wcf", "wco"))}
        common = {"cs_prev": -h, "h_prev": h, "w": normal(7, 16), "b": normal(16), **vectors}
        return {
            "cell": raw.LSTMBlockCell(x=x[0], use_peephole=True, cell_clip=0.8, **common),
            "block": raw.BlockLSTM(seq_len_max=steps, x=x, **common)[-1],
            "second": [y[:3] for y in raw.BlockLSTMV2(seq_len_max=steps, x=x, **common)],
            "gru": raw.GRUBlockCell(
                x=x[0], h_prev=h, w_ru=normal(7, 8), w_c=normal(7, 4), b_ru=normal(8), b_c=normal(4)
            ),
        }

    sweep(graph, {"x": normal(5, 2, 3), "h": normal(2, 4), "steps": np.int64(3)})


def test_quantisation_leftovers(sweep):
    def graph(x):
        codes = [
            tf.constant(integers(0, 127, 6) * 2 - k, t)
            for t, k in ((tf.quint8, 0), (tf.qint8, 128))
        ]
        quantization = tf.quantization
        return {
            "fake": [
                quantization.fake_quant_with_min_max_args(x, -1.1, 0.7, 4),
                quantization.fake_quant_with_min_max_vars(x, 0.2, 1.5, narrow_range=True),
                quantization.fake_quant_with_min_max_vars_per_channel(
                    x, -(normal(6) ** 2), [1.0] * 6
                ),
            ],
            "levels": [
                quantization.quantize_and_dequantize_v2(
                    x, -1.0, 0.8, signed, 5, given, narrow_range=given
                )
                for signed, given in ((True, True), (True, False), (False, True))
            ],
            "weights": [
                x * quantization.dequantize(each, -1.3, 2.1, mode)
                for each in codes
                for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
            ],
        }

    sweep(graph, {"x": normal(9, 6)})


def test_constants_in_each_encoding():
    def graph(x):
        types = (
            tf.float16,
            tf.float64,
            tf.int8,
            tf.uint16,
            tf.int64,
            tf.uint32,
            tf.uint64,
            tf.bool,
        )
        lists = [tf.constant(np.array(x, t.as_numpy_dtype)) for t in types for x in (3, [0, 1, 2])]
        short = v1.constant([1.0, 2.0], shape=[2, 3])
        return {
            "lists": [*lists, tf.cast(tf.constant([1.5, -2], tf.bfloat16), tf.float32)],
            "filled": [short, tf.constant(7, shape=[2, 2]), tf.zeros([0, 3])],
            "complex": [
                tf.math.imag(tf.constant(z, tf.complex64) * tf.cast(x, tf.complex64))
                for z in (2j, [1j, 3j])
            ],
        }

    evaluated(graph, {"x": normal(2)})


def test_random_numbers_have_their_distributions():
    def graph():
        n = [20_000]
        logits = tf.math.log([[0.2, 0.8]])
        draws = (tf.random.uniform(n), tf.random.normal(n), tf.random.uniform(n, 2, 6, tf.int32))
        return {"draws": [*draws, tf.random.categorical(logits, n[0])]}

    built = build(graph, {})
    found = evaluate(import_model(built.graph, outputs=list(built.outputs)).graph, [])
    for ours, theirs in zip(found, built.expected({}).values(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    moments = [(x.mean(), x.var()) for x in found]
    np.testing.assert_allclose(
        moments, [(0.5, 1 / 12), (0, 1), (3.5, 1.25), (0.8, 0.16)], atol=0.05
    )
