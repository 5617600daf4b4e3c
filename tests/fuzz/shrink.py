"""Makes a failing case smaller for as long as it fails in the same way."""

from dataclasses import fields, replace

import numpy as np
import onnx

from tests.fuzz.case import Setting, plain, reads
from tests.fuzz.graphs import declared, pruned
from tests.fuzz.reference import UnfitError, run_graph
from tests.fuzz.sketch import Value, is_fixed
from tests.fuzz.trial import Finding, examine


def shrink(worker, case, finding, examine=examine):
    """The smallest case that was reached, and its finding."""
    steps = (_fewer_runs, _fewer_nodes, _fewer_runs, _plainer_setting, _plainer_arrays)
    # An extreme case is short already, and its tolerance holds only for the values that it has.
    for simpler in (_plainer_setting,) if case.extreme else steps:
        tried = 0
        while not isinstance(runs := worker.call(run_graph, case), Finding):
            candidates = list(map(pruned, simpler(case, runs)))
            for position in range(tried, len(candidates)):
                try:
                    found = worker.call(examine, candidates[position])
                except UnfitError:
                    continue
                if found and found.kind == finding.kind:
                    case, finding = candidates[position], found
                    # With fewer nodes, what failed to help before may help now.
                    tried = 0 if simpler is _fewer_nodes else position
                    break
            else:
                break
    return case, finding


def _fewer_runs(case, runs):
    if len(case.feeds) > 1:
        yield from (replace(case, feeds=[feeds]) for feeds in case.feeds)
    elif case.shapes:
        yield replace(case, shapes={})


def _fewer_nodes(case, runs):
    made = [name for node in case.nodes for name in node.output]
    for name in made:
        # Going from one result of a node to another would never end.
        if len(case.outputs) > 1 or name not in case.nodes[-1].output:
            yield replace(case, outputs=[name])
    if len(case.outputs) > 2:
        for name in case.outputs:
            yield replace(case, outputs=[x for x in case.outputs if x != name])
    for node in reversed(case.nodes):
        if set(node.output).isdisjoint(case.outputs):
            yield _fed(case, node, runs)
    for node in case.nodes:
        first, result = (runs[0].get(x) for x in (*node.input[:1], node.output[0]))
        alike = (first.shape, first.dtype) == (result.shape, result.dtype)
        if alike and set(node.output).isdisjoint(case.outputs) and len(node.output) == 1:
            yield from _bypassed(case, node)


def _fed(case, node, runs):
    """The node's results become inputs."""
    values = [Value(name, [run[name] for run in runs]) for name in node.output]
    return replace(
        case,
        nodes=[x for x in case.nodes if x is not node],
        feeds=[feeds | {x.name: x.runs[k] for x in values} for k, feeds in enumerate(case.feeds)],
        shapes=case.shapes | {x.name: declared(x.shape) for x in values if not is_fixed(*x.shape)},
    )


def _bypassed(case, node):
    nodes = []
    for other in case.nodes:
        nodes.append(copy := onnx.NodeProto())
        copy.CopyFrom(other)
        copy.input[:] = [node.input[0] if x == node.output[0] else x for x in other.input]
    if not any(node.output[0] in reads(x) for x in nodes):
        yield replace(case, nodes=nodes)


def _plainer_setting(case, runs):
    for field in fields(Setting):
        if getattr(case.setting, field.name) != field.default:
            yield replace(case, setting=replace(case.setting, **{field.name: field.default}))


def _plainer_arrays(case, runs):
    def is_long(array):
        return array.size > 8 and not np.array_equal(array, plain(array))

    for name, array in case.constants.items():
        if is_long(array):
            yield replace(case, constants=case.constants | {name: plain(array)})
    for name in case.feeds[0]:
        if any(is_long(feeds[name]) for feeds in case.feeds):
            yield replace(case, feeds=[x | {name: plain(x[name])} for x in case.feeds])
