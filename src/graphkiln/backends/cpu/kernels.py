"""From kernel groups to kernels: chooses templates, and gives each the entry that threads call."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln.backends.cpu.attention import Attention
from graphkiln.backends.cpu.chain import Chain
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.convolution import Convolution
from graphkiln.backends.cpu.costs import TILE_CYCLES
from graphkiln.backends.cpu.depthwise import Depthwise, is_depthwise
from graphkiln.backends.cpu.loops import Loops
from graphkiln.backends.cpu.matmul import Matmul
from graphkiln.backends.cpu.sequential import Scan, Scatter, Sort
from graphkiln.backends.cpu.template import Region, Template
from graphkiln.backends.cpu.unit import KERNEL_NAME, Argument, Function, Unit
from graphkiln.backends.cpu.winograd import TILE_SIZES, Winograd, suits_winograd
from graphkiln.ir import primitives, sizes
from graphkiln.ir.sizes import Size, Symbol
from graphkiln.options import Options
from graphkiln.plan.groups import Group
from graphkiln.plan.homes import byte_count
from graphkiln.plan.model import Kernel
from graphkiln.plan.overlap import thread_shares
from graphkiln.runtime.manifest import KernelInfo

_TEMPLATES: dict[type[primitives.Op], type[Template]] = {
    primitives.Map: Loops,
    primitives.Matmul: Matmul,
    primitives.CodedMatmul: Matmul,
    primitives.Attention: Attention,
    primitives.Scan: Scan,
    primitives.Sort: Sort,
    primitives.Scatter: Scatter,
}
# A kernel that gives each thread this many tiles' worth of work gains nothing from company.
_TILES_THAT_FILL = 24


@dataclass(frozen=True, eq=False)
class CpuKernel(Kernel):
    """Kernels with equal `text` share their `function`."""

    function: str
    text: str
    headers: frozenset[str]
    extensions: frozenset[str]
    arguments: tuple[Argument, ...]
    tiles: Size
    info: KernelInfo


def templates_for(groups: Sequence[Group], context: Context, options: Options) -> list[Template]:
    """A small kernel among other branches is left to its share of the threads."""
    templates = []
    for group in groups:
        templates.append(template := _template(group, context, options.optimize))
        if context.estimate(sizes.ceildiv(template.rows, template.tile_rows)) < context.threads:
            context.split_by_columns.add(group.result)
    if context.threads == 1 or options.streams == 1:
        return templates
    shares = thread_shares(groups, [x.cycles for x in templates], context.threads)
    return [
        _template(x.group, replace(context, threads=share), options.optimize)
        if share < context.threads and not _is_large(x.cycles, context)
        else x
        for x, share in zip(templates, shares, strict=True)
    ]


def _is_large(cycles: float, context: Context) -> bool:
    return cycles >= context.threads * _TILES_THAT_FILL * TILE_CYCLES


def _template(group: Group, context: Context, optimize: bool) -> Template:
    op = group.anchor.op
    if not isinstance(op, primitives.Conv):
        return _TEMPLATES[type(op)](group, context)
    if is_depthwise(op, context.lanes):
        return Depthwise(group, context)
    direct = Convolution(group, context)
    if not optimize or not suits_winograd(group, direct):
        return direct
    options = [direct, *(Winograd(group, context, tile) for tile in TILE_SIZES)]
    by_name = {x.name: x for x in sorted(options, key=lambda template: template.cycles)}
    choice = context.decisions.choose("operator", f"algorithm {direct.title}", list(by_name))
    key = ("algorithm", direct.weights_key)
    chosen = by_name[context.packings.get(key, choice.value)]
    chosen.packing[key] = chosen.name
    if chosen.name == choice.value:
        chosen.choices.append(choice)
    return chosen


def write_kernel(source: Template | Chain, context: Context) -> CpuKernel:
    links = source.links if isinstance(source, Chain) else [source]
    result, unit = links[-1].group.result, Unit(context)
    code = Function(unit)
    code.line("char *const scratch = work->scratch;")
    tile = code.symbol("tile")
    if isinstance(source, Chain):
        tiles, scratch = source.bands, source.scratch_bytes()
    else:
        tiles = sizes.ceildiv(source.rows, source.tile_rows) * sizes.ceildiv(
            source.columns, source.tile_columns
        )
        scratch = source.scratch_bytes(_most_rows(source))
    tiles *= sizes.product(sizes.minimum(extent, 1) for extent in result.shape)
    if isinstance(source, Chain) and tiles != 0:
        source.emit(code, tile)
    elif isinstance(source, Template) and tiles != 0:
        source.emit(code, _region(code, source, tile))
    unit.add(f"void {KERNEL_NAME}(gk_work *work, int64_t tile)", code)

    for link in links:
        for choice in link.choices:
            context.decisions.apply(choice, link.group.nodes)
    inner = {link.group.result for link in links}
    reads = tuple(dict.fromkeys(x for link in links for x in link.group.reads if x not in inner))
    owners = [context.homes[x].owner for x in reads]
    earlier = {x for link in links[:-1] for x in link.group.reads}
    overwritable = tuple(
        x for x in links[-1].group.overwritable() if owners.count(x) == 1 and x not in earlier
    )
    text, title = unit.text(), "+".join(link.title for link in links)
    name = "_".join(link.name for link in links)
    function = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    moved = context.estimate(byte_count(result))
    moved += sum(x.bytes_read(y) for x in links for y in x.group.reads if y not in inner)
    return CpuKernel(
        result=result,
        reads=reads,
        overwritable=overwritable,
        symbols=frozenset[Symbol]().union(*(link.group.symbols for link in links)),
        scratch_bytes=scratch if tiles != 0 else 0,
        fills_pool=context.estimate(tiles) >= context.threads
        and _is_large(sum(x.cycles for x in links), context),
        function=function,
        text=text.replace(KERNEL_NAME, function),
        headers=frozenset(unit.headers),
        extensions=frozenset(unit.extensions),
        arguments=tuple(unit.arguments),
        tiles=tiles,
        info=_describe(source, links, title, moved),
    )


def _describe(
    source: Template | Chain, links: Sequence[Template], title: str, moved: int
) -> KernelInfo:
    configs = [link.config for link in links if link.config]
    configs += [f"band={source.band}"] if isinstance(source, Chain) else []
    origins = (x.source for link in links for x in link.choices if x.source != "default")
    return KernelInfo(
        name=title,
        nodes=tuple(dict.fromkeys(node for link in links for node in link.group.nodes)),
        config="; ".join(configs),
        config_source=next(origins, "default"),
        stream=0,
        flops=sum(link.flops for link in links),
        bytes=moved,
    )


def _most_rows(template: Template) -> Size:
    rows = template.rows
    if isinstance(rows, int):
        return sizes.ceildiv(rows, sizes.ceildiv(rows, template.tile_rows))
    return sizes.minimum(rows, template.tile_rows)


def _region(code: Function, template: Template, tile: Size) -> Region:
    """Near-equal blocks, numbered row by row, so that a thread's range of tiles shares its rows."""

    def block(hint: str, count: Size, blocks: Size, position: Size) -> tuple[Size, Size]:
        if blocks == 1:
            return 0, count
        ends = [(position + k) * count // blocks for k in (0, 1)]
        return code.let(f"{hint}_begin", ends[0]), code.let(f"{hint}_end", ends[1], 1)

    rows, columns = template.rows, template.columns
    down = code.let("row_blocks", sizes.ceildiv(rows, template.tile_rows), 1)
    across = code.let("column_blocks", sizes.ceildiv(columns, template.tile_columns), 1)
    row = code.let("row_block", tile // across)
    same = f"work->previous / {code.size(across)} == {code.size(row)}"
    code.line(f"const int staged = work->previous >= 0 && {same};")
    counts = None
    if isinstance(rows, int) and isinstance(down, int):
        counts = frozenset((rows // down, -(-rows // down)))
    return Region(
        block("row", rows, down, row),
        block("column", columns, across, code.let("column_block", tile % across)),
        _most_rows(template),
        counts,
    )
