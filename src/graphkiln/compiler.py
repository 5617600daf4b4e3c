"""The pipeline: a source model in, a runnable one out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from graphkiln import targets
from graphkiln.backends.cpu.build import Backend, Specialisation
from graphkiln.backends.cpu.toolchain import build_library, build_runtime
from graphkiln.decisions import Adviser, Decisions
from graphkiln.frontends import import_model
from graphkiln.frontends.signature import input_specs, open_size_names, output_specs
from graphkiln.options import Options
from graphkiln.passes.buckets import bucket_sizes, specialise
from graphkiln.passes.dumps import Dumps
from graphkiln.passes.pipeline import run_passes
from graphkiln.runtime import Model
from graphkiln.runtime.manifest import Manifest
from graphkiln.runtime.writer import KilnWriter

# Hears what is being done, how many of its steps are over, and how many it has.
Progress = Callable[[str, int, int], None]


def compile_model(
    source: object,
    example_inputs: object = None,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    options: Options,
    progress: Progress | None = None,
    advisers: Sequence[Adviser] = (),
) -> Model:
    report = progress or (lambda *_: None)
    chosen = targets.resolve_all(options.target)
    decisions, dumps, writer = Decisions(advisers), Dumps(options.dump_dir), KilnWriter()

    report("Reading", 0, 1)
    model = import_model(source, example_inputs, shapes=shapes, inputs=inputs, outputs=outputs)
    takes = input_specs(model)
    open_sizes = open_size_names(takes)
    cases = [{}, *bucket_sizes(buckets or {}, open_sizes)]
    graphs = [specialise(model.graph, sizes) for sizes in cases]

    optimised = []
    for position, (sizes, graph) in enumerate(zip(cases, graphs, strict=True)):
        report("Optimising", position, len(cases))
        dump = dumps.of_passes(position, graph)
        optimised.append(
            Specialisation(sizes, run_passes(graph, decisions, options.optimize, dump))
        )

    variants, libraries = [], []
    for target in chosen:
        report(f"Writing kernels for {target.name}", 0, 1)
        backend = Backend(target, options, decisions, writer.add_weight)
        variant, sources = backend.generate(optimised, open_sizes)
        dumps.write_all(target.name, {x.name: x.text for x in sources})
        variants.append(variant)
        libraries.append(
            build_library(sources, target, partial(report, f"Compiling for {target.name}"))
        )

    gives = output_specs(model, optimised[0].graph)
    manifest = Manifest(takes, gives, open_sizes, model.metadata, tuple(variants))
    file = writer.finish(manifest, libraries, {x.arch: build_runtime(x.arch) for x in chosen})
    return Model(file, threads=options.threads, max_memory_bytes=options.max_memory_bytes)
