"""Single-threaded products with a centered genes x cells matrix, in 16-bit integers.

Lanczos reads the matrix some 30 times. Half the bytes let it stay in the CPU's cache, and one instruction
multiplies twice as many values. BLAS has no such product, and would start its own threads. It may also round
identical cells differently, which would defeat their deduplication.
"""

import math
from typing import NamedTuple

import numpy as np

from .jit import kernel, subroutine
from .simd import (
    LANES,
    add_pair_products,
    aligned_empty,
    aligned_zeros,
    interleave_halves,
    load,
    prefetch,
    splat,
    store,
    sum_lanes,
    to_float32,
    transpose_block,
)

TILE = 8  # Rows whose products are summed in int32 before a conversion to float32.
MAX_BLOCK_COLUMNS = 256  # A block stays in the L2 cache between the two products of `multiply_gram`.
STRIP_ROWS = 32  # Rows of a transposed input that are copied together.
MAX_ELEMENT = 2**15 - 1
# Vectors are quantized to these magnitudes, so that no int32 sum of their products can overflow.
MAX_ROW_WEIGHT = 2**16 // TILE
MAX_COLUMN_WEIGHT = 2**16 // (MAX_BLOCK_COLUMNS // LANES)
MIN_MAGNITUDE = 1e-30  # Keeps the reciprocal of a quantization step finite in float32.
ROUNDING_BIAS = 1.5 * 2**23  # Adding this to a float32 rounds it to an integer, held in the low bits.


class QuantizedMatrix(NamedTuple):
    """A matrix with centered rows. An element's rounding error is at most 1/65,534 of its row's maximum."""

    blocks: np.ndarray
    """int32 words of shape `(n_blocks, n_padded_rows, n_block_columns / 2)`, each with the int16 values of
    two adjacent columns. The padding is zero."""
    steps: np.ndarray
    """The quantization step of each row, or 0 for a padding row."""
    sum_of_squares: float
    """That of the centered matrix. It is not finite if an element is not."""


@subroutine
def allocate_padded(row_count: int, column_count: int) -> np.ndarray:
    """Return aligned float32 zeros, with the columns rounded up to a multiple of `LANES`."""
    column_count = _round_up(column_count, LANES)
    return aligned_zeros(row_count * column_count).reshape(row_count, column_count)


@subroutine
def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@kernel
def quantize(array: np.ndarray, is_transposed: bool) -> QuantizedMatrix:
    """Center and quantize each row of a non-empty float32 matrix.

    If `is_transposed`, `array` holds the matrix's transpose, and both its dimensions are at least 8.
    """
    row_count, column_count = array.shape[::-1] if is_transposed else array.shape
    strip = np.empty((min(STRIP_ROWS, row_count), column_count if is_transposed else 0), np.float32)
    block_count, padded_count = -(-column_count // MAX_BLOCK_COLUMNS), _round_up(row_count, TILE)
    width = _round_up(-(-column_count // block_count), 2 * LANES) // 2
    blocks = (
        aligned_empty(block_count * padded_count * width)
        .view(np.int32)
        .reshape(block_count, padded_count, width)
    )
    centered, integers = aligned_zeros(2 * block_count * width), np.zeros(2 * block_count * width, np.int16)
    steps, sum_of_squares, words = np.zeros(padded_count, np.float32), 0.0, integers.view(np.int32)
    strip_start = 0
    for row in range(padded_count):
        if row < row_count:  # Padding rows keep stale values, which their step of 0 cancels.
            if is_transposed and row % STRIP_ROWS == 0:
                strip_start = min(row, row_count - len(strip))
                _transpose_strip(array, strip_start, strip)
            sum_of_squares += center_vector(
                strip[row - strip_start] if is_transposed else array[row], centered
            )
            steps[row] = _quantize_vector(centered, MAX_ELEMENT, integers)
        for block in range(block_count):
            for column in range(0, width, LANES):
                store(
                    blocks, (block * padded_count + row) * width + column, load(words, block * width + column)
                )
    return QuantizedMatrix(blocks, steps, sum_of_squares)


@subroutine
def _transpose_strip(array: np.ndarray, start: int, strip: np.ndarray) -> None:
    """Set `strip = array[:, start : start + len(strip)].T`. The last blocks overlap their predecessors."""
    height, width = array.shape
    for next_row in range(0, height, 8):
        row = min(next_row, height - 8)
        for ahead in range(row + 16, row + 24):
            for offset in range(0, STRIP_ROWS + 1, LANES):
                prefetch(array, ahead * width + start + offset)
        for next_column in range(0, len(strip), 8):
            column = min(next_column, len(strip) - 8)
            transpose_block(array, row * width + start + column, strip, column * height + row)


@subroutine
def center_vector(values: np.ndarray, result: np.ndarray) -> float:
    """Write the deviations from the mean, and return their sum of squares."""
    total, squares = 0.0, np.float32(0)
    for index in range(len(values)):
        total += values[index]
    mean = np.float32(total / len(values))  # The float64 sum makes a constant row exactly 0.
    for index in range(len(values)):
        deviation = result[index] = values[index] - mean
        squares += deviation * deviation
    return np.float64(squares)


@subroutine
def _quantize_vector(values: np.ndarray, limit: float, result: np.ndarray) -> np.float32:
    """Set the int16 `result` to `round(values / step)`, of maximum magnitude `limit`, and return `step`."""
    max_bits = np.float32(MIN_MAGNITUDE).view(np.int32)
    for index in range(len(values)):  # A floating-point maximum would not vectorize.
        max_bits = max(max_bits, np.float32(abs(values[index])).view(np.int32))
    factor = np.float32(limit) / np.int32(max_bits).view(np.float32)
    for index in range(len(values)):
        result[index] = np.float32(values[index] * factor + np.float32(ROUNDING_BIAS)).view(np.int32)
    return np.float32(1) / factor


@subroutine
def multiply_gram(matrix: QuantizedMatrix, vector: np.ndarray, result: np.ndarray) -> None:
    """Set `result = matrix @ matrix.T @ vector / matrix.sum_of_squares`. Both vectors are padded."""
    width, scale = matrix.blocks.shape[2], 1 / math.sqrt(matrix.sum_of_squares)
    weights = np.empty(len(matrix.steps), np.int16)
    weight_step = _quantize_weights(matrix, vector, weights)
    scores, integers = aligned_empty(2 * width), aligned_empty(width).view(np.int16)
    words = aligned_empty(width).view(np.int32)
    halves, ordered = integers.view(np.int64).reshape(2, -1), words.view(np.int64).reshape(-1, 2)
    for row in range(len(result)):
        result[row] = 0
    for block in range(len(matrix.blocks)):
        _combine_rows(matrix.blocks[block], weights, scores)
        score_step = _quantize_vector(scores, MAX_COLUMN_WEIGHT, integers)
        for group in range(np.uint64(width // 4)):  # Restores the order of the columns, four at a time.
            ordered[group, 0], ordered[group, 1] = halves[0, group], halves[1, group]
        _add_dot_products(matrix.blocks[block], words, np.float32(scale * weight_step * score_step), result)
    for row in range(len(matrix.steps)):
        result[row] *= np.float32(scale) * matrix.steps[row]


@kernel
def project(axes: np.ndarray, matrix: QuantizedMatrix, scores: np.ndarray) -> None:
    """Set `scores = (axes @ matrix).T`. The rows of `axes` are padded."""
    width, axis_count = matrix.blocks.shape[2], len(axes)
    weights, steps = np.empty((axis_count, len(matrix.steps)), np.int16), np.empty(axis_count, np.float32)
    for axis in range(axis_count):
        steps[axis] = _quantize_weights(matrix, axes[axis], weights[axis])
    sums = allocate_padded(axis_count, 2 * width)
    for block in range(len(matrix.blocks)):
        for axis in range(axis_count):
            _combine_rows(matrix.blocks[block], weights[axis], sums[axis])
        block_scores = scores[2 * block * width : 2 * (block + 1) * width]
        for cell in range(len(block_scores)):
            column = np.uint64(cell // 8 * 4 + cell % 4 + cell // 4 % 2 * width)
            for axis in range(axis_count):
                block_scores[cell, axis] = sums[axis, column] * steps[axis]


@subroutine
def _quantize_weights(matrix: QuantizedMatrix, vector: np.ndarray, result: np.ndarray) -> np.float32:
    """Quantize `vector * matrix.steps` into the int16 `result`, and return the step."""
    weights = np.empty(len(result), np.float32)
    for row in range(len(result)):
        weights[row] = vector[row] * matrix.steps[row]
    return _quantize_vector(weights, MAX_ROW_WEIGHT, result)


@subroutine
def _combine_rows(block: np.ndarray, weights: np.ndarray, result: np.ndarray) -> None:
    """Set the float32 `result` to `weights @ block`: columns 0 to 3 of every 8, then columns 4 to 7."""
    width, weight_pairs = block.shape[1], weights.view(np.int32)
    for column in range(0, 2 * width, LANES):
        store(result, column, splat(np.float32(0)))
    for first in range(0, len(block), TILE):
        for column in range(0, width, LANES):
            low_sums = high_sums = splat(np.int32(0))
            for offset in range(0, TILE, 2):  # One instruction multiplies the values of two rows.
                for ahead in range(2):
                    prefetch(block, (first + TILE) * width + TILE * column + (offset + ahead) * LANES)
                start = (first + offset) * width + column
                low, high = interleave_halves(load(block, start), load(block, start + width))
                pair = splat(weight_pairs[np.uint64((first + offset) // 2)])
                low_sums = add_pair_products(low_sums, low, pair)
                high_sums = add_pair_products(high_sums, high, pair)
            store(result, column, load(result, column) + to_float32(low_sums))
            store(result, width + column, load(result, width + column) + to_float32(high_sums))


@subroutine
def _add_dot_products(block: np.ndarray, words: np.ndarray, scale: np.float32, result: np.ndarray) -> None:
    """`result += scale * block @ vector`, where `words` holds `vector` as int16 pairs."""
    width = block.shape[1]
    for row in range(0, len(block), 4):
        a = b = c = d = splat(np.int32(0))
        for column in range(0, width, LANES):
            start, x = row * width + column, load(words, column)
            a = add_pair_products(a, load(block, start), x)
            b = add_pair_products(b, load(block, start + width), x)
            c = add_pair_products(c, load(block, start + 2 * width), x)
            d = add_pair_products(d, load(block, start + 3 * width), x)
        for offset, sums in enumerate((a, b, c, d)):
            result[np.uint64(row + offset)] += scale * sum_lanes(to_float32(sums))
