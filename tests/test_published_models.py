"""Models as their publishers and exporters write them, each at several sizes from one compile."""

import numpy as np
import pytest

import graphkiln
from tests.onnx_models import assert_same, random, reference_session

pytestmark = pytest.mark.full

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
DECODER = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE = [f"{part}_{layer}" for layer in range(LAYERS) for part in ("key", "value")]


def phonemes(lengths, scales):
    return {
        "input": np.random.default_rng(lengths).integers(1, 100, (len(lengths), max(lengths))),
        "input_lengths": np.array(lengths),
        "scales": np.array(scales, np.float32),
    }


def test_voice():
    path = pytest.importorskip("huggingface_hub").hf_hub_download(*VOICE)
    model, session = graphkiln.compile(path), reference_session(path)
    for lengths, pace in (([1], 1), ([7], 1), ([60], 0.8), ([13, 21], 1.2)):
        feeds = phonemes(lengths, [0, pace, 0])
        assert_same(list(model.run(feeds).values()), session.run(None, feeds), atol=1e-4)
    noisy = phonemes([20], [0.667, 1, 0.8])
    first, again, other = (model.run(noisy, seed=seed)["output"] for seed in (1, 1, 2))
    assert 0.01 < np.abs(first).max() <= 1
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def export_decoder(path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.GPT2LMHeadModel.from_pretrained(DECODER)

        def forward(self, input_ids, attention_mask, past):
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache)
            return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    past = [torch.zeros(2, HEADS, 5, HEAD_SIZE) for _ in CACHE]
    torch.onnx.export(
        Step().eval(),
        (torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), past),
        path,
        input_names=["input_ids", "attention_mask", *(f"past_{name}" for name in CACHE)],
        output_names=["logits", *(f"present_{name}" for name in CACHE)],
        dynamic_shapes=(
            {0: "batch", 1: "new"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"} for _ in CACHE],
        ),
        verbose=False,
    )


def decode(run, prompts, steps):
    """Greedy decoding from an empty cache. Yields each step's feeds and outputs."""
    tokens, batch = np.array(prompts), len(prompts)
    past = [np.zeros((batch, HEADS, 0, HEAD_SIZE), np.float32)] * len(CACHE)
    for _ in range(steps):
        feeds = {f"past_{name}": x for name, x in zip(CACHE, past, strict=True)}
        mask = np.ones((batch, past[0].shape[2] + tokens.shape[1]), np.int64)
        feeds |= {"input_ids": tokens, "attention_mask": mask}
        logits, *past = outputs = run(feeds)
        yield feeds, outputs
        tokens = logits[:, -1:].argmax(-1)


def test_decoder_with_its_cache(tmp_path):
    export_decoder(path := tmp_path / "decoder.onnx")
    model, session = graphkiln.compile(path), reference_session(path)
    runs = (lambda feeds: list(model.run(feeds).values()), lambda feeds: session.run(None, feeds))
    for prompts, steps in (([[464, 3139, 286, 4881, 318]], 32), ([[40], [1026], [1135]], 4)):
        ours, theirs = (decode(run, prompts, steps) for run in runs)
        for (fed, actual), (expected_fed, expected) in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(fed["input_ids"], expected_fed["input_ids"])
            # Logits reach 100, and either runtime is up to 4e-4 away from float64, near 0 too.
            assert_same(actual[:1], expected[:1], rtol=0, atol=1e-3)
            assert_same(actual[1:], expected[1:], atol=1e-4)


def export_lstm(path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.onnx.export(
        torch.nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True).eval(),
        (torch.zeros(1, 5, 128),),
        path,
        input_names=["x"],
        output_names=["y", "hidden", "cell"],
        dynamic_axes={"x": {0: "batch", 1: "length"}},
        dynamo=False,
    )


def test_bidirectional_lstm(tmp_path):
    export_lstm(path := tmp_path / "lstm.onnx")
    model, session = graphkiln.compile(path), reference_session(path)
    for batch, length in ((1, 1), (1, 100), (3, 17), (16, 40)):
        feeds = {"x": random(batch, length, 128)}
        assert_same(list(model.run(feeds).values()), session.run(None, feeds))
