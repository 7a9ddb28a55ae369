"""The transforms of Winograd's 3x3 convolution, and the small linear map that they are made of."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.egraph.operators.declare import Typed, axes_of, floating, operator, require
from eggfuse.egraph.operators.indexing import Padding, pad, window
from eggfuse.egraph.term import Role, Term
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Shape
from eggfuse.runtime.types import Array, TensorType

Matrix = tuple[tuple[float, ...], ...]

TAPS = 3
# Where the polynomials are evaluated, for each size of output tile, besides infinity. Opposite
# pairs share most of their arithmetic; 3/4 and 3/2 lose about half the accuracy that 1 and 2 do.
POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}


class Transforms(NamedTuple):
    """`output @ ((filter @ g) * (input @ d))` correlates the taps `g` with the samples `d`."""

    input: Matrix
    filter: Matrix
    output: Matrix


@functools.cache
def transforms(tile: int) -> Transforms:
    """By Toom-Cook interpolation."""
    points = np.array(POINTS[tile], np.float64)
    others = [np.delete(points, at) for at in range(len(points))]
    scales = [[np.prod(point - rest)] for point, rest in zip(points, others, strict=True)]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    bases = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    matrices = np.array(bases), evaluation(TAPS) / [*scales, [1]], evaluation(tile).T
    return Transforms(*(tuple(map(tuple, matrix.tolist())) for matrix in matrices))


def _mix(x: Array, axes: Sequence[int], matrix: Matrix) -> Array:
    whole = functools.reduce(np.kron, [np.array(matrix)] * len(axes)).astype(x.dtype)
    leading = np.moveaxis(x, axes, range(len(axes)))
    mixed: Array = whole @ leading.reshape(whole.shape[1], x.size // whole.shape[1])
    mixed = mixed.reshape((len(matrix),) * len(axes) + leading.shape[len(axes) :])
    return np.moveaxis(mixed, range(len(axes)), axes)


@operator(Role.REDUCTION, 1, meaning=_mix)
def mix(x: TensorType, *, axes: Sequence[int], matrix: Matrix) -> Typed:
    """Multiplies by a small literal matrix along each of `axes`."""
    axes = axes_of(axes, len(x.shape))
    require(all(x.shape[axis] == len(matrix[0]) for axis in axes), "the matrix does not fit")
    shape = tuple(len(matrix) if axis in axes else n for axis, n in enumerate(x.shape))
    return TensorType(floating(x), shape), {"axes": axes, "matrix": matrix}


def _tile_counts(image: Shape, tile: int) -> Shape:
    return tuple(dims.ceildiv(extent, tile) for extent in image)


def _result_image(shape: Shape, padding: Padding) -> Shape:
    return tuple(n + a + b - TAPS + 1 for n, (a, b) in zip(shape[2:], padding, strict=True))


def _to_tiles(x: Term, tile: int, padding: Padding) -> Term:
    span, image = tile + TAPS - 1, _result_image(x.shape, padding)
    spare = [n * tile - extent for n, extent in zip(_tile_counts(image, tile), image, strict=True)]
    whole = pad(x, padding=[(a, b + more) for (a, b), more in zip(padding, spare, strict=True)])
    patches = window(whole, size=(span, span), stride=(tile, tile), dilation=(1, 1))
    mixed = mix(patches, axes=(4, 5), matrix=transforms(tile).input)
    return mixed.permute(4, 5, 0, 2, 3, 1).flatten(2, 4).flatten(0, 1)


@operator(Role.REDUCTION, 1, definition=_to_tiles)
def to_tiles(x: TensorType, *, tile: int, padding: Padding) -> Typed:
    """Transforms the overlapping tiles of `[batch, channel, y, x]` to `[point, tile, channel]`."""
    require(len(x.shape) == 4 and len(padding) == 2 and tile in POINTS, "needs 2-D images")
    tiles = x.shape[0] * dims.product(_tile_counts(_result_image(x.shape, padding), tile))
    shape = ((tile + TAPS - 1) ** 2, tiles, x.shape[1])
    return TensorType(floating(x), shape), {"tile": tile, "padding": tuple(padding)}


def _from_tiles(x: Term, tile: int, shape: Shape) -> Term:
    span, (batch, channels, height, width) = tile + TAPS - 1, shape
    down, across = _tile_counts(shape[2:], tile)
    points = x.reshape((span, span, batch, down, across, channels))
    tiles = mix(points, axes=(0, 1), matrix=transforms(tile).output).permute(2, 5, 3, 0, 4, 1)
    whole = tiles.reshape((batch, channels, down * tile, across * tile))
    return whole.narrow(2, 0, height).narrow(3, 0, width)


@operator(Role.REDUCTION, 1, definition=_from_tiles)
def from_tiles(x: TensorType, *, tile: int, shape: Shape) -> Typed:
    """Transforms `[point, tile, channel]` back to images of this `shape`."""
    require(len(shape) == 4 and tile in POINTS, "needs 2-D images")
    tiles = shape[0] * dims.product(_tile_counts(shape[2:], tile))
    require(x.shape == ((tile + TAPS - 1) ** 2, tiles, shape[1]), "the tiles do not fit")
    return TensorType(floating(x), tuple(shape)), {"tile": tile, "shape": tuple(shape)}
