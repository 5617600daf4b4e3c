import pickle
import subprocess
import sys

import numpy as np

from graphkiln.frontends import import_model
from graphkiln.ir import pickling
from graphkiln.ir.eval.evaluator import evaluate
from tests.fuzz.graphs import draw_case
from tests.onnx_models import assert_same, make_model, node

ELSEWHERE = """
import pickle, sys
from graphkiln.decisions import Decisions
from graphkiln.ir import pickling
from graphkiln.ir.eval.evaluator import evaluate
from graphkiln.ir.verify import verify
from graphkiln.passes.pipeline import run_passes

results = []
for graph, feeds in pickling.unpacked(sys.stdin.buffer.read()):
    verify(graph)
    results.append(evaluate(graph, feeds))
    verify(run_passes(
        graph, Decisions(), optimize=True, after_each=lambda *_: None,
        lowering=[], keep_halves=False,
    ))
sys.stdout.buffer.write(pickle.dumps(results))
"""


def test_random_graphs_mean_the_same_in_another_process():
    problems = []
    for case in map(draw_case, range(40)):
        model = import_model(case.model)
        if model.input_dtypes == tuple(x.dtype for x in model.graph.inputs):
            problems.append((model.graph, [case.feeds[0][name] for name in model.input_names]))
    command = [sys.executable, "-c", ELSEWHERE]
    done = subprocess.run(command, input=pickling.packed(problems), stdout=subprocess.PIPE)
    assert done.returncode == 0
    for problem, found in zip(problems, pickle.loads(done.stdout), strict=True):
        assert_same(found, evaluate(*problem), rtol=1e-6, atol=0)


def test_depth_is_no_obstacle():
    nodes = [node("Neg", f"x{k}", f"x{k + 1}") for k in range(3001)]
    graph = import_model(make_model(nodes, {"x0": (np.float32, ["n"])}, ["x3001"])).graph
    (found,) = evaluate(pickling.unpacked(pickling.packed(graph)), [np.float32([1, -2])])
    assert found.tolist() == [-1, 2]
