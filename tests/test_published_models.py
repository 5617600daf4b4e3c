"""Models as their publishers and exporters write them, each at several sizes from one compile."""

import numpy as np
import pytest

import graphkiln
from benchmarks.decoding import decode, first_feeds
from benchmarks.suite import PROMPT, prepare
from tests.onnx_models import assert_same, random, reference_session

pytestmark = pytest.mark.full


def engines(case):
    path = prepare(case).path
    return graphkiln.compile(path), reference_session(path)


def phonemes(lengths, scales):
    return {
        "input": np.random.default_rng(lengths).integers(1, 100, (len(lengths), max(lengths))),
        "input_lengths": np.array(lengths),
        "scales": np.array(scales, np.float32),
    }


def test_voice():
    model, session = engines("piper")
    for lengths, pace in (([1], 1), ([7], 1), ([60], 0.8), ([13, 21], 1.2)):
        feeds = phonemes(lengths, [0, pace, 0])
        assert_same(list(model.run(feeds).values()), session.run(None, feeds), atol=1e-4)
    noisy = phonemes([20], [0.667, 1, 0.8])
    first, again, other = (model.run(noisy, seed=seed)["output"] for seed in (1, 1, 2))
    assert 0.01 < np.abs(first).max() <= 1
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_detector():
    model, session = engines("detr")
    for batch, height, width in ((1, 32, 32), (1, 97, 211), (2, 160, 129), (1, 480, 640)):
        feeds = {"pixel_values": random(batch, 3, height, width)}
        assert_same(list(model.run(feeds).values()), session.run(None, feeds), atol=1e-4)


def test_decoder_with_its_cache():
    model, session = engines("distilgpt2_decode")
    runs = (lambda feeds: list(model.run(feeds).values()), lambda feeds: session.run(None, feeds))
    for prompts, steps in (([PROMPT], 32), ([[40], [1026], [1135]], 4)):
        ours, theirs = (decode(run, first_feeds(prompts), steps) for run in runs)
        for (tokens, actual), (expected_tokens, expected) in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(tokens, expected_tokens)
            # Logits reach 100, and either runtime is up to 4e-4 away from float64, near 0 too.
            assert_same(actual[:1], expected[:1], rtol=0, atol=1e-3)
            assert_same(actual[1:], expected[1:], atol=1e-4)


def test_bidirectional_lstm():
    model, session = engines("bilstm")
    for batch, length in ((1, 1), (1, 100), (3, 17), (16, 40)):
        feeds = {"x": random(batch, length, 128)}
        assert_same(list(model.run(feeds).values()), session.run(None, feeds))
