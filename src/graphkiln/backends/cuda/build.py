"""The CUDA back end: optimised graphs in, one GPU's program out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.backends.cuda.context import Context
from graphkiln.backends.cuda.kernels import GpuKernel, write_kernel
from graphkiln.backends.cuda.precision import Precision
from graphkiln.backends.cuda.steps import Listing, Steps, scratch_needs
from graphkiln.backends.cuda.toolchain import compiler
from graphkiln.backends.cuda.toolchain.compiler import TritonSource
from graphkiln.decisions import Decisions
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.graph import Graph
from graphkiln.ir.sizes import Symbol
from graphkiln.options import Options
from graphkiln.plan.facts import reasons_to_store
from graphkiln.plan.groups import find_groups
from graphkiln.plan.homes import Homes
from graphkiln.plan.model import Plan
from graphkiln.plan.planner import Planner
from graphkiln.runtime.cuda import program
from graphkiln.runtime.cuda.driver import Device
from graphkiln.runtime.format.container import Library
from graphkiln.runtime.format.manifest import Variant
from graphkiln.targets import CUDA, Gpu, is_local_gpu

_STREAMS = 8


def gpus_named(names: Iterable[str]) -> list[Gpu]:
    """Each once, in the order given."""
    gpus: dict[str, Gpu] = {}
    for gpu in (Device().describe() if is_local_gpu(x) else Gpu.named(x) for x in names):
        gpus.setdefault(gpu.name, gpu)
    compiler.triton_version()
    return list(gpus.values())


@dataclass(frozen=True)
class Generated:
    """All of a variant but its cubins."""

    gpu: Gpu
    variant: Variant
    listing: Listing
    checks: Sequence[program.Require]
    cases: Sequence[program.Case]

    @property
    def sources(self) -> list[TritonSource]:
        return list(self.listing.sources)

    def compile(self, progress: Callable[[int, int], None]) -> Library:
        built, listing = compiler.build_cubins(self.sources, self.gpu, progress), self.listing
        functions = [function for function, _ in built]
        traits = listing.checks_indices, listing.reads_seed, self.gpu.starts_kernels_early
        whole = program.Program(functions, self.checks, self.cases, *traits)
        return Library(program.pack(whole, [cubin for _, cubin in built]))


@dataclass(frozen=True)
class GpuBackend:
    gpu: Gpu
    options: Options
    decisions: Decisions
    precision: Precision
    store_weights: Callable[[np.ndarray[Any, Any]], int]

    def generate(
        self, graphs: Sequence[tuple[Mapping[str, int], Graph]], open_sizes: Sequence[str]
    ) -> Generated:
        """Each graph comes with the sizes that are fixed in it. The first is the general one."""
        listing, plans = Listing(), [self.plan(graph) for _, graph in graphs]
        writers = [Steps(context, listing, open_sizes) for _, context in plans]
        checks = writers[0].entry_checks(graphs[0][1])
        cases = [
            writer.case(plan, fixed)
            for writer, (plan, _), (fixed, _) in zip(writers, plans, graphs, strict=True)
        ]
        return Generated(self.gpu, self._describe(*plans[0], listing), listing, checks, cases)

    def plan(self, graph: Graph) -> tuple[Plan, Context]:
        homes, estimate, options = Homes(graph), Estimate.of(graph), self.options
        context = Context(
            self.gpu, homes, estimate, self.decisions, self.precision, self.store_weights
        )

        def kernels_of(part: Graph) -> list[GpuKernel]:
            groups = find_groups(part, homes, epilogues=options.optimize)
            context.narrowed.update(self.precision.narrowed(part, groups, homes))
            reasons = reasons_to_store(part, groups, homes)
            return [write_kernel(group, context, reasons[group.result]) for group in groups]

        streams, reuse = options.streams or _STREAMS, options.reuse_memory
        planner = Planner(homes, estimate, kernels_of, streams, reuse, context.padded_bytes)
        return planner.plan(graph), context

    def _describe(self, plan: Plan, context: Context, listing: Listing) -> Variant:
        estimate, stages = context.estimate, list(plan.stages())
        scratch = [
            sum(program.aligned(estimate(x)) for x in scratch_needs(stage).values())
            for stage in stages
        ]
        owners = set(plan.allocations()) - set(plan.graph.outputs)
        lasting = sum(estimate(context.byte_count(owner)) for owner in owners)

        def most(figures: Iterable[int]) -> int:
            return lasting + max(map(sum, zip(figures, scratch, strict=True)), default=0)

        extents = (extent for tensor in plan.graph.inputs for extent in tensor.shape)
        unshared = sum(stage.unshared_bytes for stage in stages) + max(scratch, default=0)
        return Variant(
            target=self.gpu.name,
            arch=CUDA,
            features=frozenset(),
            kernels=tuple(listing.kernels),
            checks=tuple(listing.checks),
            arena_bytes=most(stage.arena_bytes for stage in stages),
            live_peak_bytes=most(stage.live_peak_bytes for stage in stages),
            unshared_bytes=lasting + unshared,
            streams=max((task.stream + 1 for stage in stages for task in stage.tasks), default=1),
            sizes_assumed={x.name: estimate(x) for x in extents if isinstance(x, Symbol)},
        )
