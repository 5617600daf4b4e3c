"""One damaged file, opened and run as a user would, in a worker whose memory is capped."""

import functools
import math
import random
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import onnx

import graphkiln
from graphkiln.checking.generate import missing_inputs
from graphkiln.frontends import import_model
from graphkiln.frontends.tensorflow.reading.messages import CLASSES
from graphkiln.ir.verify import verify
from graphkiln.runtime.format.container import HEADER, WEIGHTS_OFFSET
from tests.banks import stocks
from tests.fuzz.graphs import draw_case
from tests.fuzz.trial import Finding
from tests.mutations.damage import damaged_bytes, damaged_message, damaged_record

KINDS = ("onnx", "pb", "kiln", "bank")
SOURCE_KINDS = KINDS[:2]
PATIENCE_SECONDS = 60
_MEMORY_BYTES = 6 << 30
_RUN_SECONDS = 2
_ORIGINALS = 200


class _InterruptedError(Exception):
    pass


def _interrupt(*_):
    raise _InterruptedError


def _run(model):
    """A damaged model may be a valid one that loops for ever, which only Ctrl-C can end."""
    for spec in model.inputs:
        if math.prod(n for n in spec.shape if isinstance(n, int)) > 1 << 22:
            return
    feeds = missing_inputs(model.inputs, {}, {}, 0)
    signal.signal(signal.SIGPROF, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, _RUN_SECONDS)
    try:
        model.run(feeds)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _source(draw, path, kind, original):
    by_field = draw.random() < 0.6
    path.write_bytes(
        damaged_message(draw, kind, original) if by_field else damaged_bytes(draw, original)
    )
    return path


@functools.cache
def _onnx_original(number):
    return draw_case(number).model.SerializeToString()


def _onnx(draw, folder, _):
    original = _onnx_original(draw.randrange(_ORIGINALS))
    return _source(draw, folder / "model.onnx", onnx.ModelProto, original)


def _pb(draw, folder, graphs):
    return _source(draw, folder / "model.pb", CLASSES["Graph"], draw.choice(graphs))


@functools.cache
def _kiln_original(number):
    with tempfile.TemporaryDirectory() as folder:
        graphkiln.compile(_onnx_original(number)).save(path := Path(folder, "model.kiln"))
        return path.read_bytes()


def _kiln(draw, folder, _):
    data = _kiln_original(draw.randrange(20))
    parts = [HEADER.size + 4, WEIGHTS_OFFSET + 4096, len(data)]
    places = draw.choice([*map(range, parts), range(len(data) - 4096, len(data))])
    (path := folder / "model.kiln").write_bytes(damaged_bytes(draw, data, places))
    return graphkiln.load(path, max_memory_bytes=1 << 28)


@functools.cache
def _questions():
    return list(stocks.questions(stocks.network(size=6)))


def _bank(draw, folder, _):
    (path,) = stocks.files(stocks.stock(folder, stocks.answering(draw.choice(_questions()), -1)))
    path.write_bytes(draw.choice([damaged_bytes, damaged_record])(draw, path.read_bytes()))
    banks = {"op_bank_path": folder, "mdl_bank_path": folder}
    return graphkiln.compile(stocks.network(size=6), threads=stocks.THREADS, **banks)


def attempt(seed, graphs, import_only=False):
    """Says how it went, in a word or a Finding. `graphs` are frozen TensorFlow graphs."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    opener = {"onnx": _onnx, "pb": _pb, "kiln": _kiln, "bank": _bank}[KINDS[seed % len(KINDS)]]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            model = opener(random.Random(seed), Path(folder), graphs)
            if isinstance(model, Path):
                if import_only:
                    verify(import_model(model).graph)
                    return "imported"
                model = graphkiln.compile(model, threads=1, max_memory_bytes=1 << 28)
            with model:
                _run(model)
        except graphkiln.InternalError:
            return Finding("internal error", traceback.format_exc(-4))
        except graphkiln.GraphkilnError:
            return "refused"
        except _InterruptedError:
            return "interrupted"
        except Exception:
            return Finding("traceback", traceback.format_exc(-4))
    return "ran"
