"""Collective operations over the lanes of a block, and unchecked array access. All lanes must call a collective."""

from typing import Any

import warp as wp

# A lane computes this many adjacent values into a local vector. That loop cannot alias its inputs, so it is vectorized.
CHUNK_SIZE = 16
Chunk: Any = wp.types.vector(CHUNK_SIZE, float)
_GOLDEN_RATIO = wp.uint32(2654435769)  # its fractional part, times 2 ** 32


@wp.func_native("WP_TILE_SYNC();")
def synchronize_block() -> None: ...


# A function allocates its tiles on entry, from an arena that CPU threads share. So the tile operations are in functions
# of their own, which a block of one lane never calls. Every lane must read the result before that memory is reused.


@wp.func
def _sum_tile(value: Any) -> Any:
    result = wp.tile_sum(wp.tile(value, preserve_type=True))[0]
    synchronize_block()
    return result


@wp.func
def _max_tile(value: Any) -> Any:
    result = wp.tile_max(wp.tile(value))[0]
    synchronize_block()
    return result


@wp.func
def _scan_tile(value: int) -> int:
    result = wp.untile(wp.tile_scan_exclusive(wp.tile(value)))
    synchronize_block()
    return result


@wp.func
def sum_over_block(value: Any) -> Any:
    if wp.block_dim() == 1:
        return value
    return _sum_tile(value)


@wp.func
def max_over_block(value: Any) -> Any:
    """For scalars."""
    if wp.block_dim() == 1:
        return value
    return _max_tile(value)


@wp.func
def scan_over_block(value: int) -> tuple[int, int]:
    """Return the sum over the preceding lanes, and the sum over all lanes."""
    if wp.block_dim() == 1:
        return 0, value
    return _scan_tile(value), _sum_tile(value)


# On a CPU, Warp's float minimum and maximum branch on NaN. Each of these is one instruction, and returns `b` for a NaN.


@wp.func
def minimum(a: float, b: float) -> float:
    return wp.where(a < b, a, b)


@wp.func
def maximum(a: float, b: float) -> float:
    return wp.where(a > b, a, b)


@wp.func
def clamp(value: float, low: float, high: float) -> float:
    return minimum(maximum(value, low), high)


@wp.func
def pack_key(score: float, index: int) -> wp.int64:
    """Return an integer that sorts by `score`, which must not be negative, and then by `index`."""
    return (wp.int64(wp.cast(score, wp.int32)) << wp.int64(32)) | wp.int64(index)


@wp.func
def get_key_score(key: wp.int64) -> float:
    return wp.cast(wp.int32(key >> wp.int64(32)), wp.float32)


@wp.func
def get_key_index(key: wp.int64) -> int:
    return wp.int32(key & wp.int64(0x7FFFFFFF))


@wp.func
def get_golden_fraction(index: int) -> float:
    """Return `index` times the golden ratio, modulo 1. Any run of these covers 0..1 evenly."""
    return float((wp.uint32(index) * _GOLDEN_RATIO) >> wp.uint32(8)) * (1.0 / 16777216.0)


@wp.func
def hash_integer(value: int) -> int:
    """Return a non-negative pseudorandom integer."""
    return wp.int32(wp.rand_init(value) >> wp.uint32(1))


# Warp's `range` keeps its counter packed in a 64-bit word on x86, which prevents vectorization and slows a short loop
# body. The hottest loops of the kernels are therefore `while` loops.

# Warp's indexing wraps negative indices and multiplies by a stride, which prevents vectorization on a CPU.
# These take contiguous one-dimensional arrays.


@wp.func_native("return values[index];")
def load_float(values: wp.array[float], index: int) -> float: ...


@wp.func_native("return values[index];")
def load_int(values: wp.array[int], index: int) -> int: ...


@wp.func_native("return values[index];")
def load_byte(values: wp.array[wp.uint8], index: int) -> int: ...


@wp.func_native("values[index] = value;")
def store_float(values: wp.array[float], index: int, value: float) -> None: ...


@wp.func_native("values[index] = value;")
def store_int(values: wp.array[int], index: int, value: int) -> None: ...


@wp.func_native("values[index] = value;")
def store_byte(values: wp.array[wp.uint8], index: int, value: int) -> None: ...


@wp.func_native("wp::atomic_add(&values[index], value);")
def add_int(values: wp.array[int], index: int, value: int) -> None: ...


@wp.func_native("return values[index];")
def load_key(values: wp.array[wp.int64], index: int) -> wp.int64: ...


@wp.func_native("values[index] = value;")
def store_key(values: wp.array[wp.int64], index: int, value: wp.int64) -> None: ...


@wp.func_native("wp::atomic_max(&values[index], value);")
def raise_key(values: wp.array[wp.int64], index: int, value: wp.int64) -> None: ...
