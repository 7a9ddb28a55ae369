"""A product's weights, packed ahead in panels of columns, and how a tile reads them."""

import math

from eggfuse.egraph.formula import Node
from eggfuse.egraph.operators import indexing
from eggfuse.egraph.term import Term
from eggfuse.lower.ir import primitives
from eggfuse.lower.ir.builder import lane
from eggfuse.lower.ir.code import Value
from eggfuse.lower.micro import dots
from eggfuse.lower.schedule.blocking import Blocking
from eggfuse.lower.schedule.products import Product
from eggfuse.lower.schedule.signature import Signature
from eggfuse.runtime import dims
from eggfuse.runtime.abi import CACHE_LINE
from eggfuse.runtime.dims import Dim

_STREAMS = 4


class Panels:
    """Those of one `batch` of weights, among `batches`."""

    def __init__(
        self, signature: Signature, product: Product, blocks: Blocking, batch: Dim, batches: Dim
    ) -> None:
        self._b, self._product, self._blocks = signature.builder, product, blocks
        self._width = blocks.tile.vectors * product.lanes
        count = dims.ceildiv(product.columns.extent, self._width)
        self._first, self._count = batch * count, batches * count
        # A lone tile waits on memory, which serves a few long streams faster than one.
        self._strip = self._width
        if product.rows.size <= blocks.tile.rows:
            across = blocks.tile.vectors
            counts = [count for count in range(1, across + 1) if across % count == 0]
            self._strip //= min(counts, key=lambda count: abs(math.log(count / _STREAMS)))
        self._weights = signature.operand(self._packed(product.right, self._strip))
        if product.scale:
            self._scales = signature.operand(self._packed(product.scale, self._width))

    def columns(self, panel: Dim, step: Dim, vectors: int) -> list[Value]:
        """The panel's first `vectors` at that step, as the multiplying instruction takes them."""
        product, strip = self._product, self._strip
        stream = self._count * product.depth.extent * strip
        starts = (divmod(vector * product.lanes, strip) for vector in range(vectors))
        first = self._place(panel, step)
        return [
            self._widened(self._weights, first + number * stream + at * product.group)
            for number, at in starts
        ]

    def scales(self, panel: Dim, step: Dim, vector: int) -> Value:
        """Of the group that begins at that step."""
        product = self._product
        group = ((self._first + panel) * product.depth.extent + step) // product.steps[-1].extent
        return self._widened(self._scales, group * self._width + vector * product.lanes)

    def prefetch(self, panel: Dim, tile: Dim, passed: Dim, step: Dim, steps: int) -> None:
        """The block's tiles share out fetching the next panel, so memory works while they do.

        `tile` is counted from the block's first, and `step` from the `passed` of earlier passes.
        """
        if self._strip != self._width:
            return
        b, depth = self._b, self._product.depth.extent // self._blocks.passes
        share = math.ceil(self._width / self._blocks.tiles_down)
        ahead = self._place(panel + 1, passed) + (tile * depth + step) * share
        for line in range(0, steps * share, CACHE_LINE // self._weights.dtype.size):
            b.prefetch(b.offset(self._weights, ahead + line), level=2)

    def _place(self, panel: Dim, step: Dim) -> Dim:
        """In the first stream."""
        return ((self._first + panel) * self._product.depth.extent + step) * self._strip

    def _packed(self, weight: Node, strip: int) -> Term:
        """As `[stream, batch, panel, word, column, step in the word]`."""
        product = self._product
        matrix = product.weight_matrix(weight, product.columns)
        if spare := dims.example(-product.columns.extent % self._width):
            matrix = indexing.pad(matrix, padding=((0, spare),))
        (batches, depth, columns), group = matrix.shape, product.group
        across = columns // self._width, self._width // strip, strip
        return matrix.reshape((batches, depth // group, group, *across)).permute((4, 0, 3, 1, 5, 2))

    def _widened(self, packed: Value, start: Dim) -> Value:
        b, product, dot = self._b, self._product, self._product.dot
        stored = b.load(packed, start + lane(product.lanes * product.group))
        dtype = dot.right if dot else product.sum.dtype
        wide = primitives.cast(b, stored, dtype, product.estimator.machine)
        return dots.reinterpret(b, wide, dots.WORD) if dot else wide
