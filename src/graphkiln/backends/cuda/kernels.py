"""From kernel groups to kernels: chooses each one's template, and writes its source."""

import hashlib
from dataclasses import dataclass

from graphkiln.backends.common.kernel_info import describe_kernel
from graphkiln.backends.cuda.codegen.code import KERNEL_NAME, Code
from graphkiln.backends.cuda.context import Context, FaultRecord, Memory, Weights
from graphkiln.backends.cuda.template import Launch, Template
from graphkiln.backends.cuda.templates.convolution import Convolution
from graphkiln.backends.cuda.templates.flash_attention import FlashAttention
from graphkiln.backends.cuda.templates.loops import Loops
from graphkiln.backends.cuda.templates.matmul import Matmul
from graphkiln.backends.cuda.templates.sequential import Scan, Scatter, Sort
from graphkiln.backends.cuda.toolchain.compiler import TritonSource
from graphkiln.ir import primitives, sizes
from graphkiln.ir.dtypes import BOOL, DType, short_name
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.plan.groups import Group
from graphkiln.plan.model import Kernel
from graphkiln.runtime.format.manifest import KernelInfo

_TEMPLATES: dict[type[primitives.Op], type[Template]] = {
    primitives.Map: Loops,
    primitives.Matmul: Matmul,
    primitives.WeightOnlyMatmul: Matmul,
    primitives.Conv: Convolution,
    primitives.Attention: FlashAttention,
    primitives.Scan: Scan,
    primitives.Sort: Sort,
    primitives.Scatter: Scatter,
}
# With this many programs per multiprocessor, a kernel gains nothing by overlapping others.
_PROGRAMS_THAT_FILL = 8
# More would push other data out of L2.
_PREFETCHED_BYTES = range(16, 2**24)
_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from graphkiln.backends.cuda import library as gk


"""


@dataclass(frozen=True)
class Call:
    """One launch. Its parameters are the pointers and then the sizes."""

    source: TritonSource
    programs: Size
    pointers: tuple[Memory, ...]
    sizes: tuple[Symbol, ...]


@dataclass(frozen=True, eq=False)
class GpuKernel(Kernel):
    calls: tuple[Call, ...]
    info: KernelInfo


def write_kernel(group: Group, context: Context, reason: str) -> GpuKernel:
    """`reason` says why the result is stored."""
    result, estimate = group.result, context.estimate
    template = _TEMPLATES[type(group.anchor.op)](group, context)
    is_filled = sizes.product(sizes.minimum(extent, 1) for extent in result.shape)
    launches = template.launches if is_filled != 0 else ()
    calls = tuple(_call(template, x, is_filled) for x in launches)
    for choice in template.choices:
        context.decisions.apply(choice, group.nodes)
    owners = [context.homes[x].owner for x in group.reads]
    # Several threads may load one index from data. If the result replaced it, a late thread would
    # check the result instead, and report a false fault.
    may_replace = not any(isinstance(x, FaultRecord) for call in calls for x in call.pointers)
    overwritable = tuple(
        x
        for x in group.overwritable()
        if may_replace and owners.count(x) == 1 and context.stored(x) == context.stored(result)
    )
    programs = max((estimate(call.programs) for call in calls), default=0)
    return GpuKernel(
        result=result,
        reads=group.reads,
        overwritable=overwritable,
        symbols=group.symbols,
        scratch_bytes=template.scratch_bytes,
        fills_pool=programs >= _PROGRAMS_THAT_FILL * context.gpu.multiprocessors,
        calls=calls,
        info=describe_kernel(
            [template],
            config="; ".join(str(choice.value) for choice in template.choices),
            choices=template.choices,
            tiles=calls[0].programs if calls else 0,
            unfused=reason,
        ),
    )


def _call(template: Template, launch: Launch, is_filled: Size) -> Call:
    programs = launch.write(code := Code(int64_indices=False))
    if code.overflows:
        programs = launch.write(code := Code(int64_indices=True))
    pointers, symbols = code.pointers.values(), tuple(x for _, x in code.symbols.values())
    types = (*(f"*{_type_code(dtype)}" for _, _, dtype in pointers), *["i64"] * len(symbols))
    text = code.source(_early_start(code) if template.context.gpu.starts_kernels_early else ())
    digest = hashlib.sha256(repr((text, types, launch.warps, launch.stages)).encode()).hexdigest()
    name = f"{template.full_name}_{digest[:10]}"
    text = f"{_HEADER}{text.replace(KERNEL_NAME, name)}\n"
    source = TritonSource(name, text, types, launch.warps, launch.stages, template.group.nodes)
    return Call(source, programs * is_filled, tuple(x for _, x, _ in pointers), symbols)


def _early_start(code: Code) -> list[str]:
    """Programmatic dependent launch: until the kernel before ends, only weights may be read."""
    prefetches = [
        f"gk.prefetch({name}, {memory.byte_count})"
        for name, memory, _ in code.pointers.values()
        if isinstance(memory, Weights) and memory not in code.tables
        if memory.byte_count in _PREFETCHED_BYTES
    ]
    return [*prefetches, "gk.take_turn()"]


def _type_code(dtype: DType) -> str:
    name = "i1" if dtype == BOOL else short_name(dtype)
    return f"fp{name[1:]}" if name.startswith("f") else name
