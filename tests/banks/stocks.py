"""Small models that ask both banks, and records on their questions."""

import json

import numpy as np

from graphkiln import targets
from graphkiln.banks.folder import Bank
from graphkiln.banks.records import Record, Subject
from graphkiln.compiler import build
from graphkiln.decisions import Topic
from graphkiln.frontends import import_model
from graphkiln.options import Options
from tests.onnx_models import make_model, node, random

TARGET = targets.resolve("native")
THREADS = 1


def network(blocks=1, prefix="", size=24, batch=1):
    """Residual blocks of a pointwise and a depthwise convolution."""
    nodes, constants, x = [], {}, "x"
    for block in range(blocks):
        a, b, c, y, mixing, filters = (f"{prefix}{name}{block}" for name in "abcyvw")
        constants[mixing] = random(32, 32, 1, 1, seed=block) / np.float32(6)
        constants[filters] = random(32, 1, 3, 3, seed=block) / np.float32(3)
        nodes += [
            node("Conv", [x, mixing], [a], name=f"{prefix}mix{block}"),
            node("Relu", [a], [b], name=f"{prefix}relu{block}"),
            node("Conv", [b, filters], [c], name=f"{prefix}blur{block}", group=32, pads=[1] * 4),
            node("Add", [c, x], [y], name=f"{prefix}add{block}"),
        ]
        x = y
    return make_model(nodes, {"x": (np.float32, [batch, 32, size, size])}, [x], constants)


def questions(model, target=TARGET, **options):
    """Those that shape the model when every answer is the best guess, each with its nodes."""
    _, decided = build(import_model(model), {}, Options(threads=THREADS, **options), {target: []})
    return {question: nodes for each in decided for question, nodes in each.applied.items()}


def record(key="matmul f32 1", choice="a", *, level="operator", target=TARGET.name, **fields):
    topic = Topic(level, key, fields.pop("version", 1))
    return Record(Subject(target, fields.pop("threads", THREADS), topic), choice, **fields)


def answering(question, position=0, **fields):
    fields = {"level": question.level, "version": question.version, **fields}
    return record(question.key, fields.pop("choice", question.candidates[position]), **fields)


def stock(folder, *records):
    Bank.at(folder).store(records)
    return folder


def files(folder):
    return sorted(folder.glob("*/*.json"))


def contents(folder):
    return [json.loads(path.read_text()) for path in files(folder)]


def sources(model):
    return {kernel["config_source"] for kernel in model.summary()["kernels"]}
