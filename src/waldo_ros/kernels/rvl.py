"""Decoding of the RVL depth code (Wilson 2017). It is sequential, so one lane runs it."""

import numpy as np
import warp as wp

from waldo_ros.geometry.arrays import Array
from waldo_ros.kernels.launch import CPU, KernelModule, Work

KERNELS = KernelModule(__name__, lane_count=32)


def decode_rvl_words(words: Array, pixel_count: int) -> Array | None:
    """Return (pixel_count,) uint16 from uint32 `words` of nibbles, highest first; None if they are truncated or
    damaged.
    """
    depth, complete = np.zeros(pixel_count, np.uint16), np.zeros(1, np.int32)
    _decode.launch(CPU, int(len(words) > 0), np.ascontiguousarray(words, np.uint32), depth, complete)
    return depth if complete[0] else None


@KERNELS.define
def _decode(work: Work, words: wp.array[wp.uint32], depth: wp.array[wp.uint16], complete: wp.array[int]) -> None:
    """Numbers come as a count of holes, a count of measurements, and each measurement's zigzag difference from the
    last.
    """
    _block, lane = wp.tid()
    zero, one, pixel_count = wp.int64(0), wp.int64(1), wp.int64(depth.shape[0])
    pixel, remaining, value, number = wp.int64(0), wp.int64(0), wp.int64(0), wp.int64(0)
    bit_count, expects_holes = int(0), int(1)
    for index in range(wp.where(lane == 0, words.shape[0], 0)):
        for shift in range(28, -4, -4):
            nibble = int((words[index] >> wp.uint32(shift)) & wp.uint32(15))
            number = number | (wp.int64(nibble & 7) << wp.int64(bit_count))
            bit_count += 3
            if bit_count > 33:
                return
            if nibble >= 8:
                continue
            if remaining > zero:
                value += (number >> one) ^ -(number & one)
                depth[int(pixel)] = wp.uint16(value & wp.int64(65535))
                pixel += one
                remaining -= one
            elif expects_holes != 0:
                pixel += number
                expects_holes = 0
            else:
                remaining = number
                expects_holes = 1
            if pixel + remaining > pixel_count or pixel == pixel_count:
                complete[0] = wp.where(pixel + remaining == pixel_count, 1, 0)
                return
            number = wp.int64(0)
            bit_count = 0
