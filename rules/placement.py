"""Rules about where a value lives rather than what it is, and the Datalog that they become.

They derive three relations in the e-graph:

    Computed(t, kind)        some group of operators of this kind ends in t
    Inline(t, kind, role)    such a group may join a reader with this role, in one kernel
    Stored(t, layout)        t may lie in memory in this layout
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from eggfuse.egraph.alternatives import KIND_OF_ROLE, ROW_MAJOR, Fused, Layout, Scheduling
from eggfuse.egraph.engine import EGraph
from eggfuse.egraph.term import Role, Term
from eggfuse.rules.rule import Rule


@dataclass(frozen=True, eq=False, kw_only=True)
class Fusion(Rule):
    """A group of one of the kinds `producers` may run inside a reader that has one of `readers`."""

    producers: tuple[Fused, ...]
    readers: tuple[Role, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Offer(Rule):
    """`offers(term)` proposes layouts for the term or its operands."""

    offers: Callable[[Term], Iterable[tuple[Term, Layout]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Spread(Rule):
    """A term and each operand in `alike(term)` are offered one another's layouts."""

    alike: Callable[[Term], Iterable[Term]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Ahead(Rule):
    """A term for which `applies` holds may be computed once, before any call."""

    applies: Callable[[Term], bool]


@dataclass(frozen=True, eq=False, kw_only=True)
class ScheduleRule(Rule):
    """The target may do this to the loops of any kernel."""

    allows: Scheduling


def allowed(rules: Iterable[Rule]) -> dict[Scheduling, str]:
    return {rule.allows: rule.name for rule in rules if isinstance(rule, ScheduleRule)}


# A view is only an address computation, so reading through one needs no rule.
_THROUGH_VIEWS = Fusion(name="", family="", producers=(Fused.VIEW,), readers=tuple(KIND_OF_ROLE))


@dataclass
class Placements:
    """The derived relations, by class, each fact with the name of its rule."""

    inlines: dict[int, dict[tuple[Fused, Role], str | None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    layouts: dict[int, dict[Layout, str | None]] = field(default_factory=lambda: defaultdict(dict))
    applied: Counter[str] = field(default_factory=Counter)


def derive(egraph: EGraph, rules: Sequence[Rule]) -> Placements:
    rules = [_THROUGH_VIEWS, *rules]
    _state_fusion(egraph, rules)
    layouts = _state_layouts(egraph, rules)
    egraph.derive()
    found = Placements()
    for eclass, number, kind, role in egraph.rows("Inline"):
        found.inlines[eclass].setdefault((Fused(kind), Role(role)), rules[number].name or None)
    for eclass, number, layout in egraph.rows("StoredBy"):
        order, packed = layouts[layout]
        canonical = layouts[layout] if packed else Layout.of(order, egraph.terms[eclass].shape)
        if canonical != ROW_MAJOR:
            found.layouts[eclass].setdefault(canonical, rules[number].name)
    found.applied.update(by for each in found.inlines.values() for by in each.values() if by)
    found.applied.update(by for each in found.layouts.values() for by in each.values() if by)
    return found


def _state_fusion(egraph: EGraph, rules: Sequence[Rule]) -> None:
    egraph.relation("Computed", "Tensor", "i64")
    egraph.table("Inline", 4)
    egraph.table("Alone", 2)
    egraph.table("Fuses", 4)
    egraph.infer("(Computes t role) (Alone role kind)", "(Computed t kind)")
    egraph.infer(
        "(Reads t role a) (Computed a kind) (Fuses by kind role joined) (= id (Id a))",
        "(Computed t joined) (Inline id by kind role)",
    )
    for role, kind in KIND_OF_ROLE.items():
        egraph.insert("Alone", (role.value, kind.value))
    for number, rule in enumerate(rules):
        if isinstance(rule, Fusion):
            for kind in rule.producers:
                for role in rule.readers:
                    joined = max(kind, KIND_OF_ROLE[role])
                    egraph.insert("Fuses", (number, kind.value, role.value, joined.value))


def _state_layouts(egraph: EGraph, rules: Sequence[Rule]) -> list[Layout]:
    egraph.relation("Stored", "Tensor", "i64")
    egraph.relation("Alike", "Tensor", "Tensor", "i64")
    egraph.table("StoredBy", 3)
    egraph.table("Offered", 3)
    egraph.table("Paired", 3, "(Alike (Term c0) (Term c1) c2) (Alike (Term c1) (Term c0) c2)")
    conclusion = "(Stored t layout) (StoredBy id by layout)"
    egraph.infer("(Offered term by layout) (= t (Term term)) (= id (Id t))", conclusion)
    egraph.infer("(Stored other layout) (Alike other t by) (= id (Id t))", conclusion)
    layouts: dict[Layout, int] = {}
    for number, rule in enumerate(rules):
        for term in egraph.terms if isinstance(rule, Offer | Spread) else ():
            if isinstance(rule, Offer):
                for target, layout in rule.offers(term):
                    layout_id = layouts.setdefault(layout, len(layouts))
                    egraph.insert("Offered", (egraph.ids[target], number, layout_id))
            elif isinstance(rule, Spread):
                for operand in rule.alike(term):
                    egraph.insert("Paired", (egraph.ids[term], egraph.ids[operand], number))
    return list(layouts)
