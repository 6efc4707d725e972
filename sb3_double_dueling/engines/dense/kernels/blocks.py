"""The innermost loops of the matrix product, which keep a block of the result in registers.

Both add ``factors @ tile`` to ``width`` columns of the result. They start from the row ``start``, or from what the
result holds if that is null.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from sb3_double_dueling.engines.dense.kernels.simd import (
    FLOAT,
    LANES,
    VECTOR,
    WORD,
    at,
    emit_load,
    emit_prefetch,
    emit_store,
    instruction,
    splat,
    word,
)

_BYTES = 4 * LANES
#: Writing a row of the result prefetches the one that many rows further on.
AHEAD = 8


def _new_sums(builder: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(count)]


def _add_multiple(builder: Any, sums: list[Any], factor_address: Any, row: list[Any]) -> None:
    factor = splat(builder, builder.load(at(builder, factor_address, FLOAT)))
    for total, part in zip(sums, row, strict=True):
        term = builder.fmul(factor, part, flags=["contract"])
        builder.store(builder.fadd(term, builder.load(total), flags=["contract"]), total)


def _tile_row(builder: Any, address: Any, n_vectors: int) -> list[Any]:
    return [builder.load(at(builder, address, VECTOR, part * _BYTES)) for part in range(n_vectors)]


def _write(builder: Any, sums: list[Any], start: Any, out: Any, later: Any, width: Any) -> None:
    start = builder.select(builder.icmp_signed("==", start, WORD(0)), out, start)
    for part, total in enumerate(sums):
        offset, count = WORD(part * _BYTES), builder.sub(width, WORD(part * LANES))
        if part * _BYTES % 64 == 0:
            emit_prefetch(builder, builder.add(later, offset))
        initial = emit_load(builder, builder.add(start, offset), count)
        emit_store(builder, builder.add(out, offset), builder.fadd(initial, total), count)


def dense_block(n_rows: int, n_vectors: int) -> Any:
    """Row i's factor k lies at ``sources[i] + offsets[k]``, and its result at ``outs[i] + shift``."""

    @instruction(types.void, *[word] * 9)
    def block(builder: Any, *arguments: Any) -> None:
        sources, offsets, depth, tile, stride, start, outs, shift, width = arguments
        rows = [builder.load(at(builder, sources, offset=8 * row)) for row in range(n_rows)]
        sums = [_new_sums(builder, n_vectors) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            offset = builder.load(at(builder, builder.add(offsets, builder.shl(loop.index, WORD(3)))))
            tile_row = _tile_row(builder, builder.add(tile, builder.mul(loop.index, stride)), n_vectors)
            for source, row_sums in zip(rows, sums, strict=True):
                _add_multiple(builder, row_sums, builder.add(source, offset), tile_row)
        for row, row_sums in enumerate(sums):
            out, later = (builder.add(builder.load(at(builder, outs, offset=8 * i)), shift) for i in (row, row + AHEAD))
            _write(builder, [*map(builder.load, row_sums)], start, out, later, width)

    return block


def sparse_row(n_vectors: int) -> Any:
    """Visits only the factors whose bit in ``mask`` is set. The tile's rows are ``n_vectors`` apart."""

    @instruction(types.void, *[word] * 7)
    def row(builder: Any, mask: Any, factors: Any, tile: Any, start: Any, out: Any, later: Any, width: Any) -> None:
        # With few vectors two sets of sums take turns, or each addition would wait for the last.
        turns = [_new_sums(builder, n_vectors) for _ in range(1 if n_vectors >= 8 else 2)]
        unvisited = cgutils.alloca_once_value(builder, mask)
        loop, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        for sums in turns:
            bits, body = builder.load(unvisited), builder.append_basic_block()
            builder.cbranch(builder.icmp_signed("==", bits, WORD(0)), end, body)
            builder.position_at_end(body)
            lane = builder.cttz(bits, cgutils.true_bit)
            builder.store(builder.and_(bits, builder.sub(bits, WORD(1))), unvisited)
            tile_row = _tile_row(builder, builder.add(tile, builder.mul(lane, WORD(n_vectors * _BYTES))), n_vectors)
            _add_multiple(builder, sums, builder.add(factors, builder.shl(lane, WORD(2))), tile_row)
        builder.branch(loop)
        builder.position_at_end(end)
        parts = [[*map(builder.load, each)] for each in zip(*turns, strict=True)]
        _write(
            builder, [builder.fadd(*part) if len(part) == 2 else part[0] for part in parts], start, out, later, width
        )

    return row
