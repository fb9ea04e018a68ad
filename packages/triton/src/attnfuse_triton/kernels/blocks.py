"""Blocks: runs of tokens, such as a tile's queries, each with its whole head dim.

Triton's shapes are powers of two. So that 80, 192 or 576 are not padded to the next one, a block is
a tuple of parts that lie side by side: 64 + 16, 128 + 64, 512 + 64.
"""

import triton
import triton.language as tl

from attnfuse_triton.kernels.arithmetic import dot, narrow
from attnfuse_triton.kernels.quantize import widened
from attnfuse_triton.kernels.records import KernelInputs, SideLayout, Tokens, unsealed
from attnfuse_triton.kernels.sequences import Sequence, Span, clamp


@triton.constexpr_function
def part_widths(dim: int, bits: int) -> list[int]:
    """Powers of two, of 16 or more, that cover a head dim with few parts and little padding."""
    width = 1 << (max(dim, 16) - 1).bit_length()
    if width >= 64 and dim <= width // 2 + width // 4:
        width //= 2
    if bits == 32:  # `dot` splits float32 operands in three, so wide ones would spill registers.
        width = min(width, max(width // 4, 32))
    whole = max(dim - 1, 0) // width
    return [width] * whole + [1 << (max(dim - whole * width, 16) - 1).bit_length()]


@triton.constexpr_function
def _parts(dim: int, dtype: tl.dtype) -> int:
    return len(part_widths(dim, dtype.primitive_bitwidth))


@triton.constexpr_function
def _width(dim: int, dtype: tl.dtype, part: int) -> int:
    return part_widths(dim, dtype.primitive_bitwidth)[part]


@triton.jit
def stride(data: tl.tensor, in_bytes: tl.tensor) -> tl.tensor:
    """In elements, and 64 bits wide."""
    return tl.cast(in_bytes, tl.int64) // (data.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _address(x: Tokens, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    origin = x.data + batch * stride(x.data, x.batch_bytes) + head * stride(x.data, x.head_bytes)
    return origin + token * stride(x.data, x.token_bytes)


@triton.jit
def rows_of(x: Tokens, span: Span, head: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """A pointer to each of some tokens of a sequence."""
    return _address(x, span.batch, head, span.start) + positions * stride(x.data, x.token_bytes)


@triton.jit
def _cells(
    rows: tl.tensor,
    step: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    PART: tl.constexpr,
) -> tl.tuple:
    """The pointers of one part of a block, and which of them to touch."""
    FIRST: tl.constexpr = PART * _width(DIM, DTYPE, 0)
    WIDTH: tl.constexpr = _width(DIM, DTYPE, PART)
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    inside = columns < DIM if DIM < FIRST + WIDTH else tl.full(columns.shape, True, tl.int1)
    if real is not None:
        inside &= real[:, None]
    return rows[:, None] + columns.to(tl.int64) * step, inside


@triton.jit
def load(
    rows: tl.tensor, step: tl.tensor, real: tl.tensor, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Rows that are not `real` read as zeros, whatever is there. None says that all are real.

    `DTYPE` is that of the queries, which decides how every block is cut.
    """
    block = ()
    for part in tl.static_range(_parts(DIM, DTYPE)):
        cells, inside = _cells(rows, step, real, DIM, DTYPE, part)
        block += (tl.load(cells, inside, 0.0),)
    return block


@triton.jit
def store(
    rows: tl.tensor,
    step: tl.tensor,
    real: tl.tensor,
    block: tl.tuple,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    for part in tl.static_range(len(block)):
        cells, inside = _cells(rows, step, real, DIM, DTYPE, part)
        tl.store(cells, narrow(block[part], rows.dtype.element_ty), inside)


@triton.jit
def load_tokens(
    x: Tokens, span: Span, head: tl.tensor, positions: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    rows = rows_of(x, span, head, positions)
    return load(rows, x.step, positions < span.length, DIM, rows.dtype.element_ty)


@triton.jit
def store_tokens(
    x: Tokens, span: Span, head: tl.tensor, positions: tl.tensor, block: tl.tuple, DIM: tl.constexpr
) -> None:
    rows = rows_of(x, span, head, positions)
    store(rows, x.step, positions < span.length, block, DIM, rows.dtype.element_ty)


@triton.jit
def load_tile(
    x: Tokens,
    descriptor: tl.tensor,
    side: SideLayout,
    span: Span,
    head: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """One step of a walk. A descriptor stops at the tensor's end, but not at a sequence's."""
    if descriptor is not None and (not EDGE or (side.lens is None and side.offsets is None)):
        tile = descriptor.load([span.batch, head, span.start.to(tl.int32) + first, 0])
        block = (tile.reshape(TILE, tile.shape[3]),)
    else:
        within = tl.arange(0, TILE)
        rows = rows_of(x, span, head, first) + within * stride(x.data, x.token_bytes)
        real = within < span.length - first if EDGE else None
        block = load(rows, x.step, real, DIM, rows.dtype.element_ty)
    return block


@triton.jit
def load_keys(
    call: KernelInputs,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
    EDGE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """A tile of keys, and their values, in the dtype of q. It may span any number of pages."""
    DTYPE: tl.constexpr = call.q.data.dtype.element_ty
    span = sequence.keys
    if call.pages is None and call.k.data.dtype.element_ty == DTYPE:
        k = load_tile(
            call.k, k_descriptor, call.keys, span, head, first, TILE, VARIANT.head_dim, EDGE
        )
        v = load_tile(
            call.v, v_descriptor, call.keys, span, head, first, TILE, VARIANT.v_head_dim, EDGE
        )
    else:
        j = first + tl.arange(0, TILE)
        real = j < span.length if EDGE else None
        if call.pages is None:
            where = span.batch, head, span.start + j
        else:
            if call.kv_starts is not None:
                j += span.start.to(tl.int32)
            entries = call.pages.table + sequence.index.to(tl.int64) * unsealed(call.pages.width)
            page = tl.load(entries + j // VARIANT.page_size, real)
            if EDGE:  # Behind a window a table may hold -1, and only an edge reaches there.
                real &= page >= 0
            where = clamp(page, 0, unsealed(call.pages.pool) - 1), head, j % VARIANT.page_size
        center = None
        if call.k_center is not None:
            row = _address(call.k_center, sequence.index, head, tl.zeros((1,), tl.int32))
            center = load(row, call.k_center.step, None, VARIANT.head_dim, DTYPE)
        k = _load_stored(call.k, call.k_scales, center, where, real, VARIANT.head_dim, DTYPE)
        v = _load_stored(call.v, call.v_scales, None, where, real, VARIANT.v_head_dim, DTYPE)
    return k, v


@triton.jit
def _load_stored(
    x: Tokens,
    scales: Tokens,
    center: tl.tuple,
    where: tl.tuple,
    real: tl.tensor,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Loads rows and dequantizes them to `DTYPE`. `where` is (batch, head, token)."""
    stored = load(_address(x, where[0], where[1], where[2]), x.step, real, DIM, DTYPE)
    if scales is not None:
        inside = tl.full(where[2].shape, True, tl.int1) if real is None else real
        scale = tl.load(_address(scales, where[0], where[1], where[2]), inside, 0.0)[:, None]
    block = ()
    for part in tl.static_range(len(stored)):
        if scales is None:
            block += (stored[part].to(DTYPE),)
        else:
            wide = widened(stored[part]) * scale
            if center is not None:
                wide += tl.where(scale < 0, center[part], 0.0)
            block += (narrow(wide, DTYPE),)
    return block


@triton.jit
def zeros(like: Tokens, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """A block of float32 sums, cut into parts as those of `like` are."""
    DTYPE: tl.constexpr = like.data.dtype.element_ty
    block = ()
    for part in tl.static_range(_parts(DIM, DTYPE)):
        block += (tl.full((ROWS, _width(DIM, DTYPE, part)), 0, tl.float32),)
    return block


@triton.jit
def scaled(block: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = ()
    for part in tl.static_range(len(block)):
        result += (block[part] * factor,)
    return result


@triton.jit
def products(a: tl.tuple, b: tl.tuple, SWAPPED: tl.constexpr = False) -> tl.tensor:
    """`a @ b.T`: each row of a times each row of b. `SWAPPED` says that a is the keys' side."""
    total = tl.full((a[0].shape[0], b[0].shape[0]), 0, tl.float32)
    for part in tl.static_range(len(a)):
        total = dot(a[part], tl.trans(b[part]), total, SWAPPED)
    return total


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, block: tl.tuple) -> tl.tuple:
    """`sums + weights @ block`."""
    weights = narrow(weights, block[0].dtype)
    result = ()
    for part in tl.static_range(len(block)):
        result += (dot(weights, block[part], sums[part], False),)
    return result


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Each row of a times the same row of b."""
    if a[0].dtype == tl.float32:
        # Summed just as `products` sums: where one key takes all the weight, the two must cancel.
        rows = tl.arange(0, a[0].shape[0])
        total = tl.sum(tl.where(rows[:, None] == rows[None, :], products(a, b), 0.0), 1)
    else:
        total = tl.full((a[0].shape[0],), 0, tl.float32)
        for part in tl.static_range(len(a)):
            total += tl.sum(a[part].to(tl.float32) * b[part].to(tl.float32), 1)
    return total
