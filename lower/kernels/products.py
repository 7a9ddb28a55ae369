"""Finds the matrix product in a formula, and the ways in which its operands can be fed to a tile.

Nothing here knows matmul or convolution. A product is a sum of one factor that varies along the
result's innermost axis (the columns) times one that does not (the rows).
"""

import enum
from dataclasses import dataclass

from eggfuse.egraph.operators import elementwise, indexing
from eggfuse.egraph.term import Term
from eggfuse.extract.plan import Kernel
from eggfuse.lower.kernels.addresses import Access, Addresses, Nest, in_result_order
from eggfuse.lower.kernels.effort import Effort
from eggfuse.lower.kernels.formula import Apply, Node, Read, Reduce
from eggfuse.lower.kernels.schedule import Setting
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol

_MOST_PADDING_BYTES = 1 << 16
_LONG_LOOP = 4


class Feed(enum.Enum):
    AHEAD = "packed ahead"
    DIRECT = "read in place"
    SCRATCH = "packed by the task"


@dataclass(frozen=True)
class Product:
    """`sum[batch, row, column]` adds `left[batch, row, step] * right[batch, step, column]`."""

    effort: Effort
    sum: Reduce
    left: Node
    right: Node
    batch: Nest
    rows: Nest
    columns: Nest
    steps: tuple[Nest, ...]  # outermost first
    lanes: int
    outermost: Symbol  # in the result
    turned: bool  # whether the epilogue's vectors run down the rows

    @property
    def addresses(self) -> Addresses:
        return self.effort.addresses

    @property
    def rows_lead(self) -> bool:
        """Tasks follow the result's memory, so a thread keeps its part from kernel to kernel."""
        return self.outermost in self.rows

    @property
    def depth(self) -> Nest:
        return Nest(variable for nest in self.steps for variable in nest)

    def left_feeds(self) -> list[Feed]:
        if _is_plain_weight(self.addresses, self.left):
            return [Feed.AHEAD]
        return [Feed.DIRECT, Feed.SCRATCH] if self.left_stride() is not None else [Feed.SCRATCH]

    def right_feeds(self) -> list[Feed]:
        if _is_plain_weight(self.addresses, self.right):
            return [Feed.AHEAD]
        return (
            [Feed.DIRECT, Feed.SCRATCH] if isinstance(self.columns.extent, int) else [Feed.SCRATCH]
        )

    def left_stride(self) -> Dim | None:
        """The left factor's stride in the innermost steps, if a pointer a row can walk them."""
        inner, lookups = self.steps[-1], self.addresses.formula.lookups
        if not isinstance(self.left, Read):
            return None
        address = self.addresses.of(self.left).address
        varying = {*(s for guard in self.left.guards for s in dims.symbols(guard))}
        varying.update(
            v
            for at in self.left.indices
            for s in dims.symbols(at)
            if s in lookups
            for v in lookups[s].free
        )
        if varying.intersection(inner) or any(dims.coefficient(address, v) is None for v in inner):
            return None
        stride = dims.coefficient(address, inner[-1]) if inner else 0
        if stride is None or dims.symbols(stride) & {*self.left.free, *lookups}:
            return None
        span = stride * inner.extent * self.left.dtype.size
        fits = isinstance(span, int) and 0 <= span <= _MOST_PADDING_BYTES
        return stride if fits or not self.left.guards else None

    def right_transposes(self) -> bool:
        """Whether the right factor lies along the steps rather than along the columns."""

        def awkward(nest: Nest) -> int:
            reads = [
                node for node in self.addresses.formula.below(self.right) if isinstance(node, Read)
            ]
            kinds = [
                self.addresses.access(self.addresses.of(read).address, nest, self.lanes)
                for read in reads
            ]
            return sum(kind in (Access.STRIDED, Access.SCATTERED) for kind in kinds)

        return self.steps[-1].size >= self.lanes > 1 and awkward(self.steps[-1]) < awkward(
            self.columns
        )

    def weight_matrix(self, read: Node, across: Nest) -> Term:
        """A weight as `[batch, step, across]`."""
        assert isinstance(read, Read)
        every = Nest((*self.batch, *self.depth, *across))
        start = [dims.substitute(at, dict.fromkeys(every, 0)) for at in read.index]
        steps = [[dims.coefficient(at, variable) for at in read.index] for variable in every]
        picked = indexing.affine(read.parameter, shape=every.shape, start=start, steps=steps)
        return picked.reshape((self.batch.extent, self.depth.extent, across.extent))


def find(kernel: Kernel, setting: Setting, turned: bool = False) -> Product | None:
    """If `turned`, the result's innermost axis goes with the rows, and the columns are a weight."""
    formula = setting.formula(kernel)
    order = in_result_order(formula, kernel)
    sums = [node for node in formula.nodes if isinstance(node, Reduce) and _is_product(node, order)]
    if not sums or not order:
        return None
    total = max(sums, key=lambda node: Nest(node.variables).size)
    left, right = total.operands[0].operands
    if (order[-1] in left.free) != turned:
        left, right = right, left
    if order[-1] in left.free and order[-1] in right.free:
        return None
    effort = Effort(Addresses(formula, kernel, order), setting.machine)
    rows, columns = (Nest(v for v in order if v not in other.free) for other in (right, left))
    if turned and not (
        columns and isinstance(rows.extent, int) and _is_plain_weight(effort.addresses, right)
    ):
        return None
    return Product(
        effort,
        total,
        left,
        right,
        batch=Nest(v for v in order if v in left.free and v in right.free),
        rows=rows,
        columns=columns,
        steps=_steps(effort.addresses, total, left, right),
        lanes=setting.machine.lanes(total.dtype),
        outermost=order[0],
        turned=turned,
    )


def _is_product(node: Reduce, order: list[Symbol]) -> bool:
    body = node.operands[0]
    multiplies = isinstance(body, Apply) and body.op is elementwise.mul
    return node.kind == "sum" and multiplies and set(node.free) == set(order)


def _steps(addresses: Addresses, total: Reduce, left: Node, right: Node) -> tuple[Nest, ...]:
    """In the order in which the operands that cannot be packed ahead lie in memory."""
    loose = [side for side in (left, right) if not _is_plain_weight(addresses, side)]
    nodes = addresses.formula.below(*loose[:1])
    order = addresses.innermost_first(total.variables, nodes)[::-1]
    # Guards are then tested outside the innermost loop, which is worth it if that stays long.
    guarded = {s for n in nodes if isinstance(n, Read) for g in n.guards for s in dims.symbols(g)}
    if (isinstance(left, Read) and left.guards) or Nest(set(order) - guarded).size >= _LONG_LOOP:
        order.sort(key=lambda variable: variable not in guarded)
    return tuple(addresses.merged(order, nodes)) or (Nest(),)


def _is_plain_weight(addresses: Addresses, node: Node) -> bool:
    if not isinstance(node, Read) or not addresses.is_packable(node) or node.guards:
        return False
    linear = all(
        symbol in node.free and isinstance(dims.coefficient(at, symbol), int)
        for at in node.index
        for symbol in dims.symbols(at)
    )
    return linear and isinstance(Nest(node.free).extent, int)
