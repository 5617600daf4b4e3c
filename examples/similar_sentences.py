"""Compile the published MiniLM sentence encoder, and find which sentences are alike."""

import os
import statistics
import time
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

import graphkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The kiln was fired overnight to harden the pots.",
    "My train was an hour late this morning.",
    "A compiler turns source text into machine code.",
    "She baked the clay bowls until they were hard.",
    "Delays on the railway made me miss the meeting.",
    "This program translates C into assembly.",
]

Feeds = dict[str, np.ndarray]


def tokenize(sentences: list[str]) -> Feeds:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest sentence
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def similarities(token_vectors: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The cosine between each pair of sentences, each the mean of its real tokens."""
    vectors = (token_vectors * mask[:, :, None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors @ vectors.T


def closest_table(cosines: np.ndarray) -> Table:
    table = Table("Sentence", "Most alike", "Cosine")
    others = np.where(np.eye(len(cosines), dtype=bool), -np.inf, cosines)
    for sentence, row in zip(SENTENCES, others, strict=True):
        table.add_row(sentence, SENTENCES[row.argmax()], f"{row.max():.2f}")
    return table


def median_seconds(*calls: Callable[[], object]) -> list[float]:
    """Time the calls in turns, so that a slow spell of the machine hits all of them."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(7):
        for call, samples in zip(calls, times, strict=True):
            time.sleep(0.2)  # The other engine's threads spin for a while before they sleep.
            for _ in range(10):
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def onnxruntime_call(path: str, feeds: Feeds, threads: int) -> Callable[[], np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def main() -> None:
    console = Console(highlight=False)
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    feeds = tokenize(SENTENCES)
    threads = len(os.sched_getaffinity(0))

    start = time.perf_counter()
    with console.status(f"Compiling {REPOSITORY}"):
        model = graphkiln.compile(path, threads=threads)
    console.print(
        f"Compiled {REPOSITORY} for {model.target} in {time.perf_counter() - start:.1f} s, "
        "for any batch and length."
    )

    token_vectors = model.run(feeds)["last_hidden_state"]
    console.print(closest_table(similarities(token_vectors, feeds["attention_mask"])))

    peer = onnxruntime_call(path, feeds, threads)
    expected = peer()
    error = np.linalg.norm(token_vectors - expected) / np.linalg.norm(expected)
    ours, theirs = median_seconds(lambda: model.run(feeds), peer)
    batch, length = feeds["input_ids"].shape
    console.print(f"{batch} sentences of {length} tokens, on {threads} threads:")
    console.print(f"  ONNX Runtime {theirs * 1e3:7.2f} ms")
    console.print(f"  graphkiln    {ours * 1e3:7.2f} ms  [bold]{theirs / ours:.2f}x[/] its speed")
    console.print(f"The two answers differ by {error:.0e} (relative L2 error).")


if __name__ == "__main__":
    main()
