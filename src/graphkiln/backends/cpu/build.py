"""The CPU back end: optimised graphs in, the C of one target's library out."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.backends.cpu.chains.chain import Chain
from graphkiln.backends.cpu.chains.selection import link
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.driver.entry import BucketPlan, write_entry
from graphkiln.backends.cpu.driver.writer import Listing
from graphkiln.backends.cpu.kernels import CpuKernel, templates_for, write_kernel
from graphkiln.backends.cpu.template import Template
from graphkiln.decisions import Decisions
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.graph import Graph
from graphkiln.ir.sizes import Symbol
from graphkiln.options import Options
from graphkiln.plan.facts import arenas_of, reasons_to_store
from graphkiln.plan.groups import find_groups
from graphkiln.plan.homes import Homes
from graphkiln.plan.model import Plan
from graphkiln.plan.planner import Planner
from graphkiln.runtime.format.manifest import Variant
from graphkiln.targets import Target
from graphkiln.toolchain.libraries import CSource

_OPTIONAL_TYPES = re.compile(r"(?<=[_v( ])(?:[iu](?:8|16|64)|u32|b?f16|f64)\b")
# Starting the C compiler takes longer than compiling a small kernel, so those share a file.
_CHARACTERS_IN_A_FILE = 12_000
_STREAMS_FOR_A_THREAD = 2


@dataclass(frozen=True)
class Specialisation:
    """An optimised graph in which the named sizes have these values."""

    sizes: Mapping[str, int]
    graph: Graph


@dataclass(frozen=True)
class Backend:
    target: Target
    options: Options
    decisions: Decisions
    store_weights: Callable[[np.ndarray[Any, Any]], int]
    shares_weights: bool = False

    def generate(
        self, graphs: Sequence[Specialisation], open_sizes: Sequence[str]
    ) -> tuple[Variant, list[CSource]]:
        """The first graph is the general one, and the one that the figures describe."""
        packings: dict[Hashable, Any] = {}
        cases = [self._case(specialisation, packings) for specialisation in graphs]
        tasks = (task for case in cases for stage in case.plan.stages() for task in stage.tasks)
        kernels = {x.kernel.function: x.kernel for x in tasks if isinstance(x.kernel, CpuKernel)}
        listing = Listing()
        entry = write_entry(cases, open_sizes, list(kernels), listing)
        sources = [*self._files(kernels.values()), CSource("model.c", entry, optimize=False)]
        features = self.target.features.union(*(x.extensions for x in kernels.values()))
        return self._describe(cases, features, listing), sources

    def _case(self, specialisation: Specialisation, packings: dict[Hashable, Any]) -> BucketPlan:
        graph, options = specialisation.graph, self.options
        homes, estimate = Homes(graph), Estimate.of(graph)
        context = Context(
            self.target,
            options.threads,
            homes,
            estimate,
            self.decisions,
            self.store_weights,
            packings,
            self.shares_weights,
        )

        def kernels_of(part: Graph) -> list[CpuKernel]:
            groups = find_groups(part, homes, epilogues=options.optimize)
            templates = templates_for(groups, context, options)
            for template in templates:
                packings.update((key, x) for key, x in template.packing.items() if key)
            units: Sequence[Template | Chain] = templates
            if options.optimize and options.buffer_optimize:
                units = link(part, templates, context)
            reasons = reasons_to_store(part, groups, homes)
            if not options.optimize:
                reasons = dict.fromkeys(reasons, "optimize is off")
            return [write_kernel(unit, context, reasons) for unit in units]

        automatic = 1 if options.threads == 1 else options.threads * _STREAMS_FOR_A_THREAD
        streams = options.streams or automatic
        planner = Planner(homes, estimate, kernels_of, streams, options.reuse_memory)
        return BucketPlan(specialisation.sizes, planner.plan(graph), context)

    def _files(self, kernels: Iterable[CpuKernel]) -> list[CSource]:
        files: list[list[CpuKernel]] = []
        for kernel in sorted(kernels, key=lambda x: (len(x.text), x.function)):
            if not files or sum(len(x.text) for x in (*files[-1], kernel)) > _CHARACTERS_IN_A_FILE:
                files.append([])
            files[-1].append(kernel)
        return [self._file(kernels) for kernels in files]

    def _file(self, kernels: Sequence[CpuKernel]) -> CSource:
        body = "\n\n".join(kernel.text for kernel in kernels)
        lines = [f"#define GK_LANES {self.target.vector_bytes // 4}"]
        lines += [f"#define GK_USE_{x.upper()}" for x in sorted({*_OPTIONAL_TYPES.findall(body)})]
        headers = sorted({header for kernel in kernels for header in kernel.headers})
        lines += [f'#include "{header}"' for header in ("kernel.h", *headers)]
        return CSource(f"{kernels[-1].function}.c", "\n".join(lines) + f"\n\n{body}\n")

    def _describe(
        self, cases: Sequence[BucketPlan], features: frozenset[str], listing: Listing
    ) -> Variant:
        case = cases[0]
        estimate, stages = case.context.estimate, list(case.plan.stages())
        scratch = [
            self.options.threads * max(estimate(x.kernel.scratch_bytes) for x in stage.tasks)
            for stage in stages
        ]
        lasting = _lasting_bytes(case.plan, estimate)

        def most(figures: Iterable[int]) -> int:
            return lasting + max(map(sum, zip(figures, scratch, strict=True)), default=0)

        typical = {
            extent.name: estimate(extent)
            for tensor in case.plan.graph.inputs
            for extent in tensor.shape
            if isinstance(extent, Symbol)
        }
        return Variant(
            target=self.target.name,
            arch=self.target.arch,
            features=features,
            kernels=tuple(listing.kernels),
            checks=tuple(listing.checks),
            arena_bytes=most(stage.arena_bytes for stage in stages),
            live_peak_bytes=most(stage.live_peak_bytes for stage in stages),
            unshared_bytes=lasting
            + sum(x.unshared_bytes for x in stages)
            + max(scratch, default=0),
            streams=max((task.stream + 1 for stage in stages for task in stage.tasks), default=1),
            sizes_assumed=typical,
            arenas=tuple(arenas_of((x.plan, x.context.homes) for x in cases)),
        )


def _lasting_bytes(plan: Plan, estimate: Estimate) -> int:
    """Of the buffers that outlive a stage, but for the outputs."""
    owners = set(plan.allocations()) - set(plan.graph.outputs)
    return sum(estimate(owner.size) * owner.dtype.itemsize for owner in owners)
