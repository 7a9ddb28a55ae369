"""Chooses each layer's form by what the target would charge for it.

Every distinct layer, in every form, goes into one graph, unconnected, and that is searched. So a
narrow form has to beat the best float32 program for its layer, Winograd's included.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators import contractions, sources
from eggfuse.egraph.quantise import layers, mixed
from eggfuse.egraph.quantise.layers import Fixed, Form
from eggfuse.egraph.quantise.mixed import Calibration
from eggfuse.egraph.term import Role, Term, in_order
from eggfuse.extract.choose import extract
from eggfuse.extract.plan import CostModel
from eggfuse.rules.rule import Rule
from eggfuse.rules.saturate import saturate
from eggfuse.runtime.dims import Shape
from eggfuse.runtime.types import DType

_WORTH_THE_ERROR = 0.95  # of float32's price
_WORTH_MORE_ERROR = 0.9  # of a more accurate form's


class _Kind(NamedTuple):
    """What a layer's prices depend on."""

    layer: Term  # over nameless operands
    forms: tuple[Form, ...]
    zero: int | None  # of its fixed scales, if it has any
    rounds_input: bool  # no kernel makes its input, so rounding that takes one of its own


def cheapest_forms(
    graph: Graph, precision: str, calibration: Calibration, rules: Sequence[Rule], costs: CostModel
) -> dict[Term, Form]:
    """Layers that are best left in float32 are left out."""
    kinds = {layer: _kind(layer, precision, calibration) for layer in mixed.layers_of(graph)}
    trials = [
        (kind, form) for kind in dict.fromkeys(kinds.values()) for form in (None, *kind.forms)
    ]
    sketches = {trial: _sketch(number, *trial) for number, trial in enumerate(trials)}
    built = {trial: sketch for trial, sketch in sketches.items() if sketch}
    prices = dict(zip(built, _prices(list(built.values()), rules, costs), strict=True))
    chosen = {}
    for layer, kind in kinds.items():
        limit = prices[kind, None] * _WORTH_THE_ERROR
        for form in kind.forms:
            if (price := prices.get((kind, form), limit)) < limit:
                chosen[layer], limit = form, price * _WORTH_MORE_ERROR
    return chosen


def _kind(layer: Term, precision: str, calibration: Calibration) -> _Kind:
    channels, (x, w) = mixed.channels_of(layer), layer.operands
    fixed, forms = calibration.fixed.get(channels), layers.FORMS[precision]
    is_image = layer.op is contractions.conv
    if fixed and (is_image or (w.ndim == 2 and channels not in calibration.coarse)):
        forms = layers.BY_CALIBRATION
    nameless = layer.with_operands([_input("x", x.dtype, x.shape), _weight("w", w.shape)])
    while x.op.role is Role.VIEW and x.operands:
        (x,) = x.operands
    return _Kind(nameless, forms, fixed.zero if fixed else None, not x.operands)


def _input(name: str, dtype: DType, shape: Shape) -> Term:
    return sources.input_(name=name, dtype=dtype, shape=shape)


def _weight(name: str, shape: Shape) -> Term:
    return sources.weight(name=name, dtype=DType.float32, shape=shape)


def _sketch(number: int, kind: _Kind, form: Form | None) -> Term | None:
    """The layer among neighbours like itself: images come and go with their channels last."""
    (x, axis), w = mixed.channels_of(kind.layer), kind.layer.operands[1]

    def given(dtype: DType) -> Term:
        return _input(f"x{number}", dtype, x.movedim(axis, -1).shape).movedim(-1, axis)

    layer = kind.layer.with_operands([given(x.dtype), _weight(f"w{number}", w.shape)])
    vector = _weight(f"v{number}", (x.shape[axis], *[1] * (x.ndim - 1 - axis)))
    fixed = None if kind.zero is None else Fixed(vector, kind.zero, vector)
    result: Term | None = layer
    if form and form.takes and not kind.rounds_input:
        made = form.build(layer, given(form.takes), fixed)
        result = made and made.rounded(_weight(f"s{number}", ()), 0, form.takes)
    elif form:
        result = mixed.alone(layer, form, fixed)
    return result and result.movedim(axis - x.ndim, -1)


def _prices(results: Sequence[Term], rules: Sequence[Rule], costs: CostModel) -> Iterable[float]:
    terms = in_order(results, lambda term: term.operands)
    graph = Graph(tuple(term for term in terms if term.op is sources.input_), tuple(results))
    plan = extract(saturate(graph, rules).alternatives, costs)
    steps = {step.result: step for step in plan.steps}
    for result in results:
        needed = in_order([plan.stored[result]], lambda x: steps[x].operands if x in steps else ())
        yield sum(steps[each].seconds for each in needed if each in steps)
