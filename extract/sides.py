"""Cuts the small graphs that a check needs out of an e-graph, and plans each distinct one once."""

from collections.abc import Callable, Mapping

from eggfuse.egraph.alternatives import ROW_MAJOR, Alternatives, Layout
from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.extract.plan import Plan, Side, Stored, parameter
from eggfuse.runtime import dims
from eggfuse.runtime.types import TensorType

# A larger constant is not prepared for what seldom runs: its weights are read where they lie.
MOST_BYTES_PREPARED = 256 << 10


class Unavailable(Exception):
    """A side graph needs the result of a loop or a branch that has not been kept."""


class Sides:
    def __init__(self, alternatives: Alternatives, planner: Callable[[Graph], Plan]) -> None:
        self._alternatives, self._planner = alternatives, planner
        self._plans: dict[Term, Plan] = {}

    def side(self, root: Term, known: Mapping[int, Stored], layout: Layout = ROW_MAJOR) -> Side:
        """Computes `root` from the classes that are `known`, by each other class's oldest form."""
        classes, class_of = self._alternatives.classes, self._alternatives.class_of

        def oldest(term: Term) -> Term:
            eclass = classes[class_of[term]] if term in class_of else None
            return term if eclass is None else eclass.constant or eclass.term

        def stored(term: Term) -> Stored | None:
            if not term.is_constant:
                return known.get(class_of.get(term, -1))
            if term.op is sources.full:
                return None
            is_given = term.op is sources.weight or not is_large(term)
            return Stored(term, constant=True) if is_given else None

        def operands(term: Term) -> list[Term]:
            return [] if stored(term) else list(map(oldest, term.operands))

        made: dict[Term, Term] = {}
        given: dict[Term, Stored] = {}
        for term in in_order([oldest(root)], operands):
            if place := stored(term):
                order = place.layout.axes(term.ndim)
                type = TensorType(term.dtype, tuple(term.shape[axis] for axis in order))
                held = parameter(len(given), type, term.is_constant and not is_large(term))
                given[held] = place
                made[term] = _permuted(held, tuple(map(order.index, range(term.ndim))))
            elif term.op.role in (Role.CONTROL, Role.SOURCE):
                raise Unavailable
            else:
                made[term] = term.with_operands(map(made.__getitem__, operands(term)))
        output = _permuted(made[oldest(root)], layout.axes(root.ndim))
        if output not in self._plans:
            inputs = tuple(each for each in given if not each.is_constant)
            self._plans[output] = self._planner(Graph(inputs, (output,)))
        return Side(self._plans[output], tuple(given), tuple(given.values()))


def is_large(constant: Term) -> bool:
    return dims.example(constant.type.bytes) > MOST_BYTES_PREPARED


def _permuted(x: Term, order: tuple[int, ...]) -> Term:
    return x if order == tuple(range(x.ndim)) else x.permute(order)
