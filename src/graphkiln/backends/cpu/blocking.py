"""The search space of a matrix product, and the cost estimate that ranks it.

A product runs panel by panel over a block of rows. With one block, threads share out the panels and
each reads its own weights. With many, threads share out the rows and each reads all the weights.
"""

import math
from dataclasses import dataclass
from functools import cache

from graphkiln.backends.cpu.template import FAR_BYTES_PER_CYCLE, units_per_tile
from graphkiln.backends.cpu.tiles import MOST_VECTORS, rows_cycles, tallest
from graphkiln.ir.dtypes import DType
from graphkiln.targets import Target

_CANDIDATES = 12
_TILE_OVERHEAD = 200
# Filling and emptying a register tile takes as long as this many terms.
_TILE_TERMS = 4


@dataclass(frozen=True)
class Problem:
    """`groups` times `repeats` products. Each of `rows` stands for `row_height` of a matrix's rows.

    The cycles are those of a whole problem besides its products: `staging` is spent on the left
    operand by each thread that needs it, and `packing` on the right one for each block of rows.
    """

    dtype: DType
    rows: int
    row_height: int
    depth: int
    columns: int
    groups: int
    left_bytes: int
    finishing_cycles: float
    repeats: int = 1
    staging_cycles: float = 0
    packing_cycles: float = 0

    @property
    def weight_bytes(self) -> int:
        return self.groups * self.repeats * self.depth * self.columns * self.dtype.itemsize


@dataclass(frozen=True)
class Blocking:
    vectors: int
    rows: int
    panels: int
    cycles: float

    def __str__(self) -> str:
        return f"vectors={self.vectors} rows={self.rows} panels={self.panels}"


@cache
def blockings(problem: Problem, target: Target, threads: int) -> list[Blocking]:
    """The likely ways to run a problem, with the cycles from start to end, fewest first."""
    rows = max(problem.rows, 1)
    counts = {1, rows} | {m * k << n for m in (1, threads) for k in (1, 3, 5, 7) for n in range(20)}
    heights = sorted({-(-rows // count) for count in counts if count <= rows})
    found = [
        _estimate(problem, target, threads, vectors, height)
        for vectors in range(MOST_VECTORS, 0, -1)
        if vectors == 1 or (vectors - 1) * target.vector_bytes // 4 < problem.columns
        for height in heights
    ]
    return sorted(found, key=lambda blocking: blocking.cycles)[:_CANDIDATES]


def _estimate(problem: Problem, target: Target, threads: int, vectors: int, rows: int) -> Blocking:
    lanes, height = target.vector_bytes // 4, rows * problem.row_height
    blocks = max(-(-problem.rows // rows), 1)
    whole, rest = divmod(max(-(-problem.columns // lanes), 1), vectors)
    panels = max(problem.groups, 1) * (whole + (rest > 0))
    per_term = whole * rows_cycles(target, tallest(target, problem.dtype, vectors), height)
    per_term += rows_cycles(target, tallest(target, problem.dtype, rest), height) if rest else 0
    block_cycles = problem.groups * problem.repeats * per_term * (problem.depth + _TILE_TERMS)
    block_cycles += problem.finishing_cycles / blocks + problem.packing_cycles
    sharers = threads // math.gcd(blocks, threads)
    tile_panels = units_per_tile(panels, block_cycles / panels, sharers)
    tiles_in_block = -(-panels // tile_panels)
    own_tiles = -(-blocks * tiles_in_block // threads)
    own_blocks = -(-own_tiles // tiles_in_block)
    tile_cycles = block_cycles / tiles_in_block + _TILE_OVERHEAD
    # Threads never run quite in step, so the others wait for a part of the last tile.
    waiting = tile_cycles / 8 if threads > 1 else 0
    arithmetic = own_tiles * tile_cycles + own_blocks * problem.staging_cycles / blocks + waiting

    room, block_bytes = target.l2_bytes * 0.6, problem.left_bytes / blocks
    result_bytes = height * problem.repeats * vectors * lanes * problem.dtype.itemsize
    own_share = own_tiles / tiles_in_block
    kept = _kept(problem.weight_bytes + block_bytes + result_bytes, room)
    weights = problem.weight_bytes * (min(own_share, 1) * kept + own_share * (1 - kept))
    kept = _kept(block_bytes + result_bytes, room)
    passes = own_share * panels / max(problem.groups, 1)
    left = block_bytes * (own_blocks * kept + passes * (1 - kept))
    if blocks < threads:
        # The rows were written by all the threads, and the next kernel's will be read by all.
        left += block_bytes
    memory = (weights + left) / FAR_BYTES_PER_CYCLE
    cycles = max(arithmetic, memory) + min(arithmetic, memory) / 3
    return Blocking(vectors, rows, tile_panels, cycles)


def _kept(footprint: float, room: float) -> float:
    """How much of some data is still in a cache when it is read again."""
    return min(max(2 - footprint / room, 0), 1)
