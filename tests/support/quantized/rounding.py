"""Rounds a matrix, [outputs, inputs], to codes and scales, whichever scheme then stores them.

Seeded weights have nearly the same range everywhere, so scales and zeros are scattered on purpose: a reader
that takes a neighbour's gets other numbers.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from support import seeded
from support.quantized.stored import Floats, Stored, rounded, widened

Integers = NDArray[np.int64]


def _magnitudes(mantissa_bits: int, bias: int, count: int) -> Floats:
    exponents, mantissas = np.divmod(np.arange(count), 1 << mantissa_bits)
    whole = np.where(exponents > 0, mantissas + (1 << mantissa_bits), mantissas)
    return np.array(np.ldexp(whole, np.maximum(exponents, 1) - bias - mantissa_bits), np.float32)


class SmallFloat(NamedTuple):
    magnitudes: Floats  # By code.
    sign_bit: int


E4M3 = SmallFloat(_magnitudes(3, 7, 127), 0x80)
E2M1 = SmallFloat(_magnitudes(1, 1, 8), 0x8)


class FloatCodes(NamedTuple):
    codes: Integers
    scales: Stored  # [rows of blocks, columns of blocks]
    weights: Floats  # What they stand for.


class IntegerCodes(NamedTuple):
    codes: Integers  # From 0 up, as are the zeros.
    zeros: Integers  # [outputs, groups]
    scales: Stored  # [outputs, groups]
    groups: Integers  # Of each input.
    weights: Floats


def _draws(label: str, shape: tuple[int, ...], count: int) -> Integers:
    return seeded.words(label, int(np.prod(shape))).reshape(shape).astype(np.int64) % count


def scattered(label: str, least: Floats) -> Floats:
    return np.array(least * (1 + _draws(label, least.shape, 1024) / 512), np.float32)


def next_power_of_two(label: str, least: Floats) -> Floats:
    return np.array(np.ldexp(1.0, np.frexp(least)[1]), np.float32)


def scattered_power_of_two(label: str, least: Floats) -> Floats:
    return np.array(np.ldexp(next_power_of_two(label, least), _draws(label, least.shape, 4)), np.float32)


def just_over_a_power_of_two(label: str, least: Floats) -> Floats:
    return scattered_power_of_two(label, least) * np.float32(1.01)


ScaleChoice = Callable[[str, Floats], Floats]


def to_floats(
    label: str, matrix: Floats, kind: SmallFloat, block: tuple[int, int], scale_type: str, choose: ScaleChoice
) -> FloatCodes:
    """A side of 0 makes a block as long as the matrix. The last blocks may be short."""
    rows, columns = (side or whole for side, whole in zip(block, matrix.shape, strict=True))
    largest = np.abs(matrix)
    for axis, side in enumerate((rows, columns)):
        largest = np.maximum.reduceat(largest, np.arange(0, matrix.shape[axis], side), axis)
    scales = rounded(scale_type, choose(label, largest / kind.magnitudes[-1]))
    spread = widened(scales)[np.arange(matrix.shape[0]) // rows][:, np.arange(matrix.shape[1]) // columns]
    codes = np.searchsorted((kind.magnitudes[1:] + kind.magnitudes[:-1]) / 2, np.abs(matrix) / spread)
    weights = np.copysign(kind.magnitudes[codes], matrix) * spread
    return FloatCodes(codes + kind.sign_bit * np.signbit(matrix), scales, weights)


class Grid(NamedTuple):
    bits: int = 4
    group: int = 32  # 0 gives each output one scale. The last group may be short.
    symmetric: bool = False
    shuffled: bool = False  # As after `desc_act`, with another order for each matrix.
    zeros: tuple[int, ...] = ()  # If given, each group takes one of these, and its weights are clipped.


def _zeros(label: str, grid: Grid, shape: tuple[int, int]) -> Integers:
    middle = 1 << grid.bits - 1
    choices = grid.zeros or ([middle] if grid.symmetric else range(middle * 5 // 8, middle * 11 // 8))
    return np.array(choices)[_draws(f"{label} zeros", shape, len(choices))]


def to_integers(label: str, matrix: Floats, grid: Grid, scale_type: str) -> IntegerCodes:
    inputs, top = matrix.shape[1], (1 << grid.bits) - 1
    size = grid.group or inputs
    order = np.arange(inputs)
    if grid.shuffled:
        order = np.argsort(seeded.words(f"{label} order", inputs), kind="stable")
    groups = np.argsort(order) // size
    largest = np.maximum.reduceat(np.abs(matrix)[:, order], np.arange(0, inputs, size), 1)
    zeros = _zeros(label, grid, largest.shape)
    scales = rounded(scale_type, scattered(label, np.divide(largest, 0.75 * top, dtype=np.float32)))
    spread = widened(scales)[:, groups]
    codes = np.clip(np.rint(matrix / spread).astype(np.int64) + zeros[:, groups], 0, top)
    return IntegerCodes(codes, zeros, scales, groups, (codes - zeros[:, groups]).astype(np.float32) * spread)


def packed(codes: Integers, bits: int, word_bits: int = 32) -> NDArray[np.int32]:
    """Along the last axis, with the first code in a word's lowest bits."""
    count = word_bits // bits
    assert 0 <= codes.min() <= codes.max() < 1 << bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    words = (padded.reshape(*codes.shape[:-1], -1, count) << bits * np.arange(count)).sum(-1)
    return np.array(words, np.uint32).view(np.int32)
