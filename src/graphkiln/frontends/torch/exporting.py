"""From a module, an exported program or a .pt2 file to a `Program`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.interface import Shapes
from graphkiln.frontends.torch import archive, files, state, tracing, trees
from graphkiln.frontends.torch.names import distinct
from graphkiln.frontends.torch.operators.randomness import refuse_training
from graphkiln.frontends.torch.program import Program
from graphkiln.frontends.torch.registry import decompositions


def program_of(source: Any, example_inputs: object, shapes: Shapes) -> Program:
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise UnsupportedError(f"cannot compile TorchScript. {files.SCRIPT_ADVICE}")
    if isinstance(source, torch.nn.Module):
        exported, names = tracing.export(source, example_inputs, shapes)
        return _program(exported, names, tracing.ROOT)
    if isinstance(source, Mapping):
        raise UnsupportedError(
            f"cannot compile a state dict, which holds weights but no graph. {files.WEIGHTS_ADVICE}"
        )
    if not isinstance(source, str | os.PathLike | torch.export.ExportedProgram):
        raise UnsupportedError(
            f"cannot compile a source of type {type(source).__name__}. "
            "Pass a torch.nn.Module, an ExportedProgram or the path of a .pt2 file"
        )
    if example_inputs is not None:
        raise UnsupportedError(
            "`example_inputs` is for sources that must be traced, and an exported program has "
            "been. Leave it out, and fix sizes with `shapes`."
        )
    exported = archive.load(Path(source)) if isinstance(source, str | os.PathLike) else source
    return _program(exported, _input_names(exported))


def _input_names(exported: Any) -> list[str]:
    positional, keywords = exported.call_spec.in_spec.children()
    named = exported.module_call_graph[0].signature.forward_arg_names or ()
    named = named[: positional.num_children] if len(named) >= positional.num_children else ()
    return [*trees.leaf_names(positional, named, "input"), *trees.leaf_names(keywords)]


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _program(exported: Any, names: Sequence[str], root: str = "") -> Program:
    refuse_training(exported.graph_module, root)
    with tracing.blaming_pytorch("decompose the exported program"):
        lowered = exported.run_decompositions(decompositions())
    signature, stored = lowered.graph_signature, lowered.constants | lowered.state_dict
    inputs, weights, unused = {}, {}, iter(distinct(names))
    placeholders = lowered.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            weights[node] = stored.get(spec.target)
        elif _is_traced(node.meta.get("val")):
            inputs[next(unused)] = node
        else:
            weights[node], _ = spec.arg.value, next(unused)

    returned = list(zip(lowered.graph.output_node().args[0], signature.output_specs, strict=True))
    kept = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    if changed := [
        spec.target.removeprefix(f"{root}.") for _, spec in returned if spec.kind in kept
    ]:
        raise state.refusal(changed)
    results = [x for x, spec in returned if spec.kind == OutputKind.USER_OUTPUT]
    labels = distinct(trees.leaf_names(lowered.call_spec.out_spec))
    outputs = {
        name: x for name, x in zip(labels, results, strict=True) if not isinstance(x, str | None)
    }
    if not outputs:
        raise InputError("the module returns no tensor")
    ranges = lowered.range_constraints | exported.range_constraints
    guards = list(dict.fromkeys((*exported._guards_code, *lowered._guards_code)))
    return Program(lowered.graph_module, inputs, weights, outputs, ranges, guards, root=root)
