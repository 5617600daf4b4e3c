"""Greedy decoding with a key-value cache, around any engine."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.engines import Infer

LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE = [f"{part}_{layer}" for layer in range(LAYERS) for part in ("key", "value")]
_PAST = [f"past_{name}" for name in CACHE]


def _feeds(tokens: np.ndarray, past: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    mask = np.ones((len(tokens), past[0].shape[2] + tokens.shape[1]), np.int64)
    return {"input_ids": tokens, "attention_mask": mask, **dict(zip(_PAST, past, strict=True))}


def first_feeds(prompts: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    empty = np.zeros((len(prompts), HEADS, 0, HEAD_SIZE), np.float32)
    return _feeds(np.array(prompts), [empty] * len(CACHE))


def decode(
    infer: Infer, feeds: dict[str, np.ndarray], steps: int
) -> Iterator[tuple[np.ndarray, Sequence[np.ndarray]]]:
    """Yields each step's chosen tokens and the model's outputs."""
    for _ in range(steps):
        logits, *past = outputs = infer(feeds)
        tokens = logits[:, -1:].argmax(-1)
        yield tokens, outputs
        feeds = _feeds(tokens, past)


def whole_decoding(infer: Infer, steps: int) -> Infer:
    """All the steps as one call. The last outputs hold the cache, and so depend on every token."""
    return lambda feeds: deque(decode(infer, feeds, steps), maxlen=1)[0][1]
