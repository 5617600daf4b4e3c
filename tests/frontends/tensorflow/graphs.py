"""Build a graph in TensorFlow, and compare the compiled model with TensorFlow's own results."""

import contextlib
import os
from dataclasses import dataclass

import numpy as np

import graphkiln
from graphkiln.frontends import import_model
from graphkiln.ir.eval.evaluator import evaluate

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

v1 = tf.compat.v1


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, np.int32)


def random_boxes(*shape):
    corner = np.abs(normal(*shape, 2)) * 0.3
    return np.concatenate([corner, corner + np.abs(normal(*shape, 2, seed=1)) * 0.3 + 0.2], -1)


@contextlib.contextmanager
def control_flow(version):
    """Version 1 is Switch, Merge and TensorArray; version 2 is If, While and TensorList."""
    (v1.disable_control_flow_v2 if version == 1 else v1.enable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


@dataclass(frozen=True)
class Built:
    graph: tf.Graph
    outputs: dict[str, str]

    def expected(self, feeds):
        # TensorFlow's own rewrites would only take time.
        config = v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(graph=self.graph, config=config) as session:
            return session.run(self.outputs, {f"{name}:0": x for name, x in feeds.items()})

    def saved(self, path):
        path.write_bytes(self.graph.as_graph_def().SerializeToString())
        return path


def build(function, feeds, open_axes=None):
    """`function` takes a placeholder for each feed, and gives a dict of tensors or of lists."""
    with tf.Graph().as_default() as graph:
        given = {}
        for name, x in feeds.items():
            opened = (open_axes or {}).get(name, ())
            shape = [None if axis in opened else n for axis, n in enumerate(np.shape(x))]
            given[name] = v1.placeholder(np.asarray(x).dtype, shape, name)
        outputs = {}
        for label, results in function(**given).items():
            for k, tensor in enumerate(tf.nest.flatten(results)):
                outputs[f"out/{label}_{k}"] = tf.identity(tensor, f"out/{label}_{k}").name
    return Built(graph, outputs)


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    wrong = {}
    for name, x in found.items():
        y = np.asarray(expected[name])
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            wrong[name] = f"{x.dtype}{x.shape} is not {y.dtype}{y.shape}"
        elif not np.allclose(x, y, *[tolerance * (x.dtype.kind == "f")] * 2, equal_nan=True):
            wrong[name] = f"off by {np.abs(x.astype(float) - y).max()}"
    assert not wrong, wrong


def compare(tmp_path, function, *runs, open_axes=None, tolerance=2e-5):
    """One compilation, from a file, for all the outputs and all the sets of feeds."""
    built = build(function, runs[0], open_axes)
    path = built.saved(tmp_path / "graph.pb")
    model = graphkiln.compile(path, inputs=list(runs[0]), outputs=list(built.outputs))
    for feeds in runs:
        assert_close(model.run(feeds), built.expected(feeds), tolerance)
    return model


def evaluated(function, *runs, open_axes=None, tolerance=2e-5):
    """Through the NumPy evaluator, which is enough to judge a translation."""
    built = build(function, runs[0], open_axes)
    model = import_model(built.graph, inputs=list(runs[0]), outputs=list(built.outputs))
    for feeds in runs:
        results = evaluate(model.graph, [np.asarray(x) for x in feeds.values()])
        found = dict(zip(built.outputs, map(np.asarray, results), strict=True))
        assert_close(found, built.expected(feeds), tolerance)
    return model
