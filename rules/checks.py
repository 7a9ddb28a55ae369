"""Works out which e-nodes rest on a rewrite that holds only for well-behaved values.

The search merges the two sides of a "rounding" rule like any others, so that further rules see
through them. Afterwards its equalities are replayed in order. The forms that an equality brings
into a class take on its rule's check, and the checks of the e-nodes that it matched.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from eggfuse.egraph.alternatives import Checked, Condition
from eggfuse.egraph.operators import elementwise
from eggfuse.egraph.patterns import Head, Match, is_variable
from eggfuse.egraph.term import Operator, Role, Term, under_views
from eggfuse.rules.conditions import is_finite
from eggfuse.rules.equation import Equation, operands_of
from eggfuse.rules.inference import Visit, conclusion_of
from eggfuse.rules.rule import Numerics

Key = tuple[Operator, str, tuple[int, ...]]

_PASSING_ON = (
    *(elementwise.add, elementwise.sub, elementwise.mul, elementwise.neg, elementwise.abs_),
    *(elementwise.sqrt, elementwise.log, elementwise.cast, elementwise.watch),
    elementwise.where,  # what it does not select has no bearing on the result
)


class Derivation(NamedTuple):
    """An equality, as the search found it."""

    rule: Equation
    left: Term
    right: Term
    matches: Sequence[Match]
    added: Sequence[Term]  # the terms that were new to the e-graph

    @property
    def needs_check(self) -> bool:
        if (known := stays_in_range(self.matches)) is not None:
            return not known
        return may_need_check(self.rule, self.added) and not self._only_moves_a_maximum()

    def _only_moves_a_maximum(self) -> bool:
        """Or a minimum. The right side then computes only values that the left side does too."""
        if len(self.matches) != 1 or len(self.rule.patterns) != 1:
            return False
        (match,) = self.matches
        if not any(map(_selects, match.heads.values())):
            return False
        bound = set(operands_of(match))

        def outline(head: Head | Term, operands: list[object]) -> object:
            if _selects(head):
                return operands[0]
            order = frozenset if head.op.commutative else tuple
            return head.op, repr(tuple(head.attrs.values())), order(operands)

        def left(node: Term) -> object:
            if is_variable(node):
                return match.terms[node]
            return outline(match.heads[node], list(map(left, node.operands)))

        def right(term: Term, depth: int) -> object:
            if term in bound or depth < 0:
                return term
            return outline(term, [right(each, depth - 1) for each in term.operands])

        (root,) = self.rule.spelling_of(match)
        is_same = left(root) == right(self.right, len(match.heads))
        return is_same and not self.rule.conditions(match)


def may_need_check(rule: Equation, added: Sequence[Term] = ()) -> bool:
    return rule.numerics is Numerics.rounding and not (rule.keeps_range and rule.keeps_range(added))


def stays_in_range(matches: Sequence[Match]) -> bool | None:
    """Whether the right side is finite wherever the left is, if the rule has told of this one."""
    return next((conclusion_of(x).keeps_range for x in matches if isinstance(x, Visit)), None)


def _selects(head: Head | Term) -> bool:
    return head.op.role is Role.REDUCTION and head.attrs.get("kind") in ("max", "min")


def key_of(op: Operator, label: str, children: Iterable[int]) -> Key:
    """What congruent terms have in common."""
    return op, label, tuple(sorted(children) if op.commutative else children)


def checks_of(
    derivations: Iterable[Derivation], class_of: Mapping[Term, int], is_new: Callable[[Term], bool]
) -> dict[Key, tuple[Checked, ...]]:
    """`class_of` lists the terms oldest first. `is_new` tells those that the model lacks."""
    keys = {t: key_of(t.op, t.label, map(class_of.__getitem__, t.operands)) for t in class_of}
    ages = {key: age for age, key in enumerate(dict.fromkeys(keys.values()))}
    forms: dict[Key, list[Key]] = {}  # those known to be equal so far, the oldest first
    checks: dict[Key, tuple[Checked, ...]] = {}
    for found in derivations:
        sides = [forms.setdefault(keys[x], [keys[x]]) for x in (found.left, found.right)]
        older, younger = sorted(sides, key=lambda side: ages[side[0]])
        if older is younger:
            continue
        matched = (key for match in found.matches for key in _matched(match, class_of))
        brought = [check for key in matched for check in checks.get(key, ())]
        if brought or found.needs_check:
            brought += _own_check(found, is_new)
        for key in younger:
            forms[key] = older
            if brought:
                checks[key] = tuple(dict.fromkeys([*checks.get(key, ()), *brought]))
        older += younger
    return checks


def _matched(match: Match, class_of: Mapping[Term, int]) -> Iterator[Key]:
    for term in conclusion_of(match).premises if isinstance(match, Visit) else ():
        yield key_of(term.op, term.label, map(class_of.__getitem__, term.operands))
    for node, head in match.heads.items():
        children = (class_of[match.terms[operand]] for operand in node.operands)
        yield key_of(head.op, repr(tuple(head.attrs.values())), children)


def _own_check(found: Derivation, is_new: Callable[[Term], bool]) -> list[Checked]:
    """An exact rule has one only if it moves an unsure value behind something that hides it."""
    rule, hidden = found.rule, [x for term in found.added for x in hidden_by(term) if is_new(x)]
    if not hidden and not found.needs_check:
        return []
    bound = [x for match in found.matches for x in _operands(match)]
    bound += [x for x in hidden if x not in found.added]
    conditions = [each for match in found.matches for each in rule.conditions(match)]
    conditions += [Condition((is_finite(x),)) for x in dict.fromkeys(hidden)]
    if not conditions and not any(x.dtype.is_float for x in (found.left, *found.added)):
        return []  # integers regroup exactly
    return [Checked(rule.name, tuple(conditions), tuple(dict.fromkeys(bound)))]


def _operands(match: Match) -> Sequence[Term]:
    return conclusion_of(match).operands if isinstance(match, Visit) else operands_of(match)


def hidden_by(term: Term) -> Sequence[Term]:
    """The operands in which an infinity or a NaN might leave no trace in the result."""
    operands = term.operands
    if term.op is elementwise.div:
        operands = operands[1:]
    elif term.op.role is Role.COMPOUND:
        operands = tuple(map(under_views, operands[:2]))
    elif term.dtype.is_float:
        selects = _selects(term) or "softmax" in term.op.name
        is_function = term.op.role in (Role.ELEMENTWISE, Role.OPAQUE) and term.op not in _PASSING_ON
        operands = operands if selects or is_function else ()
    return [x for x in operands if x.dtype.is_float and _rounds(x)]


def _rounds(term: Term) -> bool:
    role = under_views(term).op.role
    return role >= Role.ELEMENTWISE and role is not Role.MOVE
