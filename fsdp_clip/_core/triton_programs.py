"""The Triton programs. Importing this needs Triton, and `triton.py` launches them.

Note [The table]
  One int64 tensor describes `count` gradients, sorted by slot. It has four rows of that length:
  their addresses, their lengths, their slots, and the first program of each. A fifth row has the
  first program of each slot, and then the number of programs.

  A program works on `tiles` tiles of one gradient. Tiles cover its body, which runs from the first
  16-byte boundary to the last, so that they are read and written 16 bytes at a time. The first
  program of a gradient also takes the few elements before and after the body.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(table, count, DTYPE: tl.constexpr):
    """This program's gradient: its pointer, the lengths of its parts, its slot, and which part."""
    program = tl.program_id(0).to(tl.int64)
    low = program * 0
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + 3 * count + middle) <= program
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    SIZE: tl.constexpr = 8 if tl.float64 == DTYPE else 4 if tl.float32 == DTYPE else 2
    address, length = tl.load(table + low), tl.load(table + count + low)
    head = tl.minimum((-address & 15) // SIZE, length)
    body = (length - head) // (16 // SIZE) * (16 // SIZE)
    part = program - tl.load(table + 3 * count + low)
    return address, head, body, length, tl.load(table + 2 * count + low), part


@triton.jit
def _tile(address, head, body, tile, DTYPE: tl.constexpr, TILE: tl.constexpr):
    """Pointers and a mask. The hints let the compiler use 16-byte instructions."""
    SIZE: tl.constexpr = 8 if tl.float64 == DTYPE else 4 if tl.float32 == DTYPE else 2
    start = (address + (head + tile * TILE) * SIZE).to(tl.pointer_type(DTYPE))
    left = tl.minimum(body - tile * TILE, TILE).to(tl.int32)
    offsets = tl.arange(0, TILE)
    return tl.multiple_of(start, 16) + offsets, offsets < tl.multiple_of(left, 16 // SIZE)


@triton.jit
def _edges(address, head, body, length, DTYPE: tl.constexpr):
    offsets = tl.arange(0, 16).to(tl.int64)
    offsets = tl.where(offsets < head, offsets, offsets + body)
    return address.to(tl.pointer_type(DTYPE)) + offsets, offsets < length


@triton.jit
def _bits(x):
    """Floats without a sign keep their order as integers, with NaN on top. `max` drops a NaN."""
    if x.dtype == tl.float64:
        return x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _combine(one, other, MAXIMUM: tl.constexpr):
    if MAXIMUM:
        return tl.maximum(_bits(one), _bits(other)).to(tl.float64, bitcast=True)
    else:
        return one + other


@triton.jit
def _power(pointers, mask, ORDER: tl.constexpr, WIDE: tl.constexpr):
    """The sum of |x| ** ORDER in float64, or the largest |x| for an ORDER of 0."""
    x = tl.abs(tl.load(pointers, mask, other=0.0).to(WIDE))
    if ORDER == 1 or ORDER == 2:
        power = tl.sum(x if ORDER == 1 else x * x, 0).to(tl.float64)
        if power == float("inf"):  # float32 may have overflowed on finite values
            wide = x.to(tl.float64)
            power = tl.sum(wide if ORDER == 1 else wide * wide, 0)
    else:
        largest = tl.max(_bits(x), 0).to(WIDE, bitcast=True)
        power = largest.to(tl.float64)
        if ORDER != 0:  # noqa: SIM102 (the first test is made when compiling)
            # Relative to the largest element, no power overflows, and none that counts underflows.
            if (power > 0) & (power < float("inf")):
                ratio = x / largest
                logarithm = tl.log2(tl.where(ratio > 0, ratio, 1.0))
                shares = tl.where(ratio > 0, tl.exp2(tl.full((), ORDER, WIDE) * logarithm), 0.0)
                power = tl.exp2(tl.full((), ORDER, tl.float64) * tl.log2(power))
                power *= tl.sum(shares, 0).to(tl.float64)
    return power


@triton.jit(do_not_specialize=["count", "tiles"])
def powers(
    table,
    parts,
    count,
    tiles,
    ORDER: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write each program's power to `parts`."""
    address, head, body, length, _, part = _locate(table, count, DTYPE)
    total = tl.full((), 0, tl.float64)
    if (part == 0) & (body < length):
        edges, in_edges = _edges(address, head, body, length, DTYPE)
        total = _power(edges, in_edges, ORDER, WIDE)
    tile = part * tiles
    while (tile < (part + 1) * tiles) & (tile * TILE < body):
        pointers, mask = _tile(address, head, body, tile, DTYPE, TILE)
        total = _combine(total, _power(pointers, mask, ORDER, WIDE), ORDER == 0)
        tile += 1
    tl.store(parts + tl.program_id(0), total)


@triton.jit(do_not_specialize=["count", "slots"])
def fold(table, parts, out, count, slots, MAXIMUM: tl.constexpr, TILE: tl.constexpr):
    """Combine the parts of each slot, always in the same order. Later slots get a 0."""
    slot = tl.program_id(0)
    start = tl.load(table + 4 * count + tl.minimum(slot, slots))
    stop = tl.load(table + 4 * count + tl.minimum(slot + 1, slots))
    totals = tl.full((TILE,), 0, tl.float64)
    while start < stop:
        offsets = start + tl.arange(0, TILE)
        totals = _combine(totals, tl.load(parts + offsets, offsets < stop, other=0.0), MAXIMUM)
        start += TILE
    if MAXIMUM:
        tl.store(out + slot, tl.max(_bits(totals), 0).to(tl.float64, bitcast=True))
    else:
        tl.store(out + slot, tl.sum(totals, 0))


@triton.jit(do_not_specialize=["count", "tiles", "stride"])
def scale(
    table,
    scales,
    stride,
    count,
    tiles,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Multiply by the scale of the slot. If that is 1, no gradient is read or written."""
    address, head, body, length, slot, part = _locate(table, count, DTYPE)
    factor = tl.load(scales + slot * stride).to(WIDE)
    if factor != 1:
        if (part == 0) & (body < length):
            edges, in_edges = _edges(address, head, body, length, DTYPE)
            tl.store(edges, (tl.load(edges, in_edges).to(WIDE) * factor).to(DTYPE), in_edges)
        tile = part * tiles
        while (tile < (part + 1) * tiles) & (tile * TILE < body):
            pointers, mask = _tile(address, head, body, tile, DTYPE, TILE)
            tl.store(pointers, (tl.load(pointers, mask).to(WIDE) * factor).to(DTYPE), mask)
            tile += 1
