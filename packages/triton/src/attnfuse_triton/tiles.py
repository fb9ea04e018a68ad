"""Which tile a kernel runs a problem with. It is looked up: nobody waits for an autotuner."""

import re
from typing import Literal, NamedTuple, get_args

from attnfuse_core import Problem
from attnfuse_core.sparse import BLOCK, GROUP
from attnfuse_triton.tile_table import TABLE

SMALLEST_TILE = 16  # what a tensor core takes, along every axis
MAX_REGISTERS = 255  # that a thread can have

# With more queries than this, each head is worth tiles of its own. Decode also relies on all its
# queries lying in one group of a sparse mask.
_MAX_DECODE_QUERIES = GROUP

Stage = Literal["prefill", "decode", "grad_queries", "grad_keys"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Tile(NamedTuple):
    """A program owns some tokens of one side, and walks over those of the other in steps."""

    owned: int
    step: int
    warps: int
    stages: int  # the depth of the pipeline of loads
    descriptors: bool = False  # whether to load through tensor descriptors, where strides allow
    # A thread's limit. A lower one lets a further program share the multiprocessor.
    registers: int = MAX_REGISTERS

    def __str__(self) -> str:
        limit = f",r{self.registers}" * (self.registers < MAX_REGISTERS)
        sizes = f"{self.owned}x{self.step},w{self.warps},s{self.stages}"
        return sizes + limit + ",d" * self.descriptors

    @classmethod
    def parse(cls, text: str) -> "Tile":
        owned, step, warps, stages, *limit = map(int, re.findall(r"\d+", text))
        return cls(owned, step, warps, stages, text.endswith(",d"), *limit)

    def smaller(self) -> "Tile | None":
        """The next tile to try if this one needs too much shared memory."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        if self.step > SMALLEST_TILE:
            return self._replace(step=self.step // 2)
        if self.owned > SMALLEST_TILE:
            return self._replace(owned=self.owned // 2, warps=min(self.warps, 4))
        return self._replace(stages=1) if self.stages > 1 else None


class TableKey(NamedTuple):
    """The architecture, input width and largest head dim that a row of the table serves."""

    arch: int
    bits: int
    dim: int


Table = dict[TableKey, dict[Stage, Tile]]


def parse_table(text: str) -> Table:
    table = {}
    for line in text.strip().splitlines()[1:]:
        cells = line.split()
        tiles = zip(STAGES, cells[3:], strict=True)
        table[TableKey(*map(int, cells[:3]))] = {
            s: Tile.parse(cell) for s, cell in tiles if cell != "-"
        }
    return table


TILES = parse_table(TABLE)
_DIMS = sorted({row.dim for row in TILES})
_ARCHS = {row.arch for row in TILES}


def is_decode(problem: Problem) -> bool:
    return problem.q_len <= _MAX_DECODE_QUERIES


def row_for(problem: Problem) -> TableKey:
    # The interpreter takes sm90's tiles, so that it runs the descriptors too.
    arch = 90 if problem.gpu is None else problem.gpu.arch
    if arch not in _ARCHS:  # Any chip has sm86's instructions, and at least its shared memory.
        arch = 100 if 100 < arch < 120 else 86
    widest = max(problem.head_dim, problem.v_head_dim)
    return TableKey(arch, 8 * problem.dtype.itemsize, next(dim for dim in _DIMS if widest <= dim))


def tile_for(problem: Problem, stage: Stage) -> Tile:
    """The table's tile for plain attention, shrunk to leave room for the problem's features."""
    tile = TILES[row_for(problem)][stage]
    if stage != "decode" and (extra := _extra_bytes(problem)):
        step = tile.step // 2 if stage == "prefill" else min(tile.step, 32)
        step = max(step if extra <= 4 else step // 2, SMALLEST_TILE)
        tile = tile._replace(step=step, warps=8 if tile.owned >= 128 else tile.warps)
        tile = tile._replace(registers=MAX_REGISTERS)
    if tile.descriptors and (problem.layout == "thd" or problem.has_q_lens or problem.has_kv_lens):
        # Boundary tiles then load through pointers, which need more registers.
        if stage == "grad_keys":
            tile = tile._replace(step=min(tile.step, 32), descriptors=False)
        else:
            tile = tile._replace(step=min(tile.step, 64))
    if problem.has("sparse_queries"):
        tile = tile._replace(owned=min(tile.owned, BLOCK), step=min(tile.step, BLOCK))
        if stage != "decode" and _is_short_of_registers(problem):
            tile = tile._replace(step=max(tile.step // 2, SMALLEST_TILE))
    if problem.kv_dtype is not None and stage == "prefill":  # Keys are widened in registers.
        tile = tile._replace(step=min(tile.step, 64), registers=MAX_REGISTERS)
    if problem.page_size is not None:  # Looking pages up takes every other stage of the pipeline.
        tile = tile._replace(stages=2 * tile.stages - 1)
    return tile


def keys_share_a_pass(problem: Problem) -> bool:
    """Whether registers hold the gradients of k and v at once. If not, each gets a launch."""
    room = 256 if _extra_bytes(problem) else 512
    if problem.has("sparse_queries") and (room < 512 or _is_short_of_registers(problem)):
        room //= 2
    return (problem.head_dim + problem.v_head_dim) * problem.dtype.itemsize <= room


def _is_short_of_registers(problem: Problem) -> bool:
    """Before sm90, tensor cores take operands only from registers, which leaves few to spare."""
    return row_for(problem).arch < 90


def _extra_bytes(problem: Problem) -> int:
    """Roughly the bytes that biases, masks and dropout add to each score in a tile."""
    terms = sum(term.dtype.itemsize for term in (*problem.biases, problem.mask) if term)
    return terms + 2 * bool(problem.dropout) + problem.has_alibi
