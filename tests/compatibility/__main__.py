"""python -m tests.compatibility: keep this version's names, and its files if they are new."""

from pathlib import Path

import numpy as np

import graphkiln
from graphkiln import targets
from graphkiln.banks import records
from graphkiln.runtime.format import container
from tests.banks import stocks
from tests.compatibility.surface import surface
from tests.onnx_models import make_graph, make_model, node, random

FOLDER = Path(__file__).parent / "released"
NAMES = FOLDER / "surface.txt"
BANK_TARGET = "x86-64-v2"


def source():
    """Open sizes, a checked index, packed weights, a branch, and a size from data."""
    one, other = (make_graph([node(x, "b", "z")], {}, ["z"]) for x in ("Relu", "Tanh"))
    nodes = [
        node("Gather", "table,ids", "a", name="embed"),
        node("MatMul", "a,w", "b"),
        node("If", "flag", "y", then_branch=one, else_branch=other),
        node("NonZero", "ids", "places"),
    ]
    inputs = {"ids": (np.int64, ["n"]), "flag": (np.bool_, [])}
    model = make_model(nodes, inputs, ["y", "places"], {"table": random(9, 8), "w": random(8, 20)})
    model.metadata_props.add(key="author", value="graphkiln")
    return model


def main():
    kiln = FOLDER / f"format-{container.FORMAT_VERSION}-abi-{container.ABI_VERSION}.kiln"
    bank = FOLDER / f"bank-format-{records.FORMAT_VERSION}"
    FOLDER.mkdir(exist_ok=True)
    if not kiln.exists():
        graphkiln.compile(source(), target=["portable", "aarch64"], threads=2).save(kiln)
    if not bank.exists():
        questions = stocks.questions(stocks.network(), targets.resolve(BANK_TARGET))
        for level in ("subgraph", "operator"):
            question = next(x for x in questions if x.level == level)
            seconds = dict(zip(question.candidates[:2], (0.002, 0.001), strict=True))
            fields = {"target": BANK_TARGET, "seconds": seconds, "date": "2026-01-02T03:04:05Z"}
            stocks.stock(bank, stocks.answering(question, 1, **fields))
        (bank / BANK_TARGET / ".lock").unlink(missing_ok=True)
    released = NAMES.read_text().splitlines() if NAMES.exists() else []
    NAMES.write_text("".join(f"{line}\n" for line in sorted({*released, *surface()})))


if __name__ == "__main__":
    main()
