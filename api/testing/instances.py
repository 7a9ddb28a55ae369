"""Derives small programs on which a rule fires, from nothing but the rule."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from eggfuse.egraph import ops
from eggfuse.egraph.draws import Draw
from eggfuse.egraph.matching import matches_in
from eggfuse.egraph.operators import sources
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.patterns import ANY_OF, Head, HeadVariable, Match, is_variable
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.term import Operator, Role, Term, flat, subterms
from eggfuse.rules import probes
from eggfuse.rules.equation import UNSUITED, Equality, Equation, Patterns, Rewrite, several
from eggfuse.rules.saturate import is_ahead
from eggfuse.rules.variables import Sort, bind_attribute
from eggfuse.runtime import dims
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType, TensorType
from eggfuse.testing import variety
from eggfuse.testing.perturb import perturbed

_MOST_ELEMENTS = 300_000
_TRIES_TO_CHANGE = 4
_ATTEMPTS_PER_CASE = 50
_BUILT_PER_CASE = 7
_WEIGHT_OF_NEW = 6


class Instance(NamedTuple):
    equalities: tuple[Equality, ...]
    program: Sequence[Term]
    choices: Sequence[int]  # what to replay, or to vary for one like it
    facts: variety.Facts
    matches: Sequence[Match]

    @property
    def terms(self) -> list[Term]:
        return subterms(flat(self.equalities))

    @property
    def leaves(self) -> list[Term]:
        return [x for x in self.terms if x.op in (sources.input_, sources.weight)]

    @property
    def size(self) -> tuple[int, ...]:
        """Orders instances by how easy they are to read."""
        leaves = self.leaves
        return (
            sum(dims.example(x.type.elements) for x in leaves),
            sum(x.dtype is not DType.float32 for x in leaves),
            len(self.terms) + sum(x.ndim for x in leaves),
        )


class Instances:
    def __init__(self, rule: Equation, random: Random) -> None:
        self._rule, self._random = rule, random
        functions = (rule.sides, rule.guard) if isinstance(rule, Rewrite) else ()
        self.notable = probes.numbers_in(*functions)
        self.built = 0  # programs that were well typed, whether or not the rule fired

    def search(self, attempts: int) -> Iterator[Instance]:
        """Distinct instances: new ones, and others that differ in one thing from an earlier one."""
        found: dict[object, Instance] = {}
        filled: list[Instance] = []  # what is near an empty one is mostly empty too
        known: set[object] = set()
        for attempt in range(attempts):
            scarce = attempt > 100 + 8 * len(found)
            if filled and attempt % 2 == 0 and (scarce or attempt % 4):
                instance = self._changed(self._random.choice(filled))
            elif found and scarce and attempt % 3:
                instance = self.near(self._random.choice(filled or list(found.values())))
            else:
                large = attempt % (2 if scarce else 10) == 1 and (scarce or bool(self.notable))
                instance = self._drawn([int(large)])
            if instance and instance.equalities not in found:
                found[instance.equalities] = instance
                if all(0 not in x.shape for x in instance.leaves):
                    filled += [instance] * (1 if instance.facts <= known else _WEIGHT_OF_NEW)
                    known |= instance.facts
                yield instance

    def varied(self, cases: int) -> list[Instance]:
        """Drawing costs less than trying, so more are drawn than wanted. The unusual come first."""
        drawn = []
        for instance in self.search(cases * _ATTEMPTS_PER_CASE):
            drawn.append(instance)
            if len(drawn) >= cases and self.built >= cases * _BUILT_PER_CASE:
                break
        elements = [sum(dims.example(x.type.elements) for x in each.terms) for each in drawn]
        return [drawn[at] for at in variety.most_varied_first([x.facts for x in drawn], elements)]

    def near(self, instance: Instance) -> Instance | None:
        choices, random = list(instance.choices), self._random
        if random.random() < 0.3:
            return self._changed(instance)
        for _ in range(random.choice((1, 1, 2, 3))):
            choices[random.randrange(len(choices))] = random.choice((0, 2, random.randrange(999)))
        return self._drawn(choices)

    def _changed(self, instance: Instance) -> Instance | None:
        """A guard that lets too much through shows just beside what it is meant to."""
        if any(x.op.role is Role.OPAQUE for x in subterms(instance.program)):
            return self._drawn([0])  # such a call's type does not follow from its operands
        for _ in range(_TRIES_TO_CHANGE):
            try:
                program = perturbed(instance.program, Proposer(Draw(self._random), self.notable))
            except Exception:  # a guess at an attribute may raise anything
                continue
            if program != instance.program:
                return self._fired(program, instance.choices)
        return None

    def _drawn(self, replay: Sequence[int]) -> Instance | None:
        rule, draw = self._rule, Draw(self._random, replay)
        large = draw.below(2) == 1
        if rule.examples and draw.below(4) < 3:
            try:
                program = list(several(rule.examples(Random(draw.below(2**30)))))
            except IllTyped:
                return None
        else:
            try:
                program = _Builder(rule, Proposer(draw, self.notable, large)).program()
            except Exception:  # a guess at an attribute may raise anything
                return None
        return self._fired(program, draw.made)

    def _fired(self, program: list[Term], choices: Sequence[int]) -> Instance | None:
        rule = self._rule
        if any(dims.example(x.type.elements) > _MOST_ELEMENTS for x in subterms(program)):
            return None
        self.built += 1
        matches = [
            match
            for roots in rule.spellings
            for match in matches_in(roots, program)
            if not is_ahead(rule, match)
        ]
        try:
            pairs = [(a, b) for a, b in rule.equalities(matches, []) if a is not b]
        except UNSUITED:
            if isinstance(rule, Rewrite):
                return None
            raise
        if not pairs:
            return None
        facts = variety.facts_of(program, [right for _, right in pairs])
        return Instance(tuple(dict.fromkeys(pairs)), program, choices, facts, matches)


class _Builder:
    """Builds a pattern bottom up. Each operator types the variables that it meets first."""

    def __init__(self, rule: Equation, proposer: Proposer) -> None:
        self._rule, self._p, self._draw = rule, proposer, proposer.draw
        self._variables = rule.variables if isinstance(rule, Rewrite) else {}
        self._bindings: dict[str, Any] = {}
        self._made: list[Term] = []
        self._leaves: list[Term] = []

    def program(self) -> list[Term]:
        rule, draw = self._rule, self._draw
        if not isinstance(rule, Rewrite):
            return self._siblings(draw.of(rule.spellings))
        patterns = draw.of((rule.patterns, *rule.spellings))
        native = any(each.native for each in rule.variables.values())
        if (
            all(x.op is not sources.opaque for x in subterms(patterns))
            and draw.below(3) < 2 + native
        ):
            self._build(patterns)
        for name, (sort, symbol, _, is_optional) in rule.variables.items():
            if name in self._bindings or is_optional:
                continue
            if isinstance(symbol, HeadVariable):
                self._bindings[name] = probes.LazyHead(symbol, self._p)
            elif sort is Sort.TENSOR:
                self._bindings[name] = self._leaf(name, self._loosely_related())
            else:
                self._bindings[name] = probes.attribute_value(self._p, name, sort)
        return list(several(rule.sides(**self._bindings)[0]))

    def _siblings(self, patterns: Patterns) -> list[Term]:
        """Several instances that share some variables, for rules that merge their matches."""
        roots = self._build(patterns)
        shared = {name: x for name, x in self._bindings.items() if self._draw.below(3) < 2}
        for _ in range(self._draw.of((1, 2, 0, 3))):
            self._bindings = dict(shared)
            roots += self._build(patterns)
        return roots

    def _build(self, roots: Patterns) -> list[Term]:
        built: dict[Term, Term] = {}
        for node in subterms(roots):
            if node.operands:
                built[node] = self._draw.retried(lambda node=node: self._node(node, built), 6)  # type: ignore[misc]
                self._made.append(built[node])
        return [built[root] for root in roots if root in built]

    def _node(self, node: Term, built: dict[Term, Term]) -> Term:
        draw, bindings = self._draw, dict(self._bindings)
        head = bindings.get(node.attrs["head"].name) if node.op is ANY_OF else None
        op: Operator = node.op
        if node.op is ANY_OF:
            op = head.op if head else draw.of(node.attrs["head"].operators)
        known = [built.get(x) or bindings.get(x.attrs.get("name", "")) for x in node.operands]
        types = [x.type if isinstance(x, Term) else None for x in known]
        # Repeating an earlier use of the operator is what makes two branches fit together.
        earlier = [x for x in self._made if (x.op, len(x.operands)) == (op, len(known))]
        like = draw.of(earlier) if earlier and draw.below(3) < 2 else None
        proposed = self._p.operands(op, types)
        if like and draw.below(4) < 3:
            proposed = [a or b.type for a, b in zip(types, like.operands, strict=True)]
        operands = [
            x if isinstance(x, Term) else self._operand(written, type, bindings)
            for x, written, type in zip(known, node.operands, proposed, strict=True)
        ]
        attributes = dict(like.attrs) if like else self._p.attributes(op, proposed)
        if head:
            attributes = dict(head.attrs)
        for name, written in node.attrs.items() if node.op is not ANY_OF else ():
            bind_attribute(written, attributes.get(name), bindings)
            if written is not None:
                attributes[name] = _filled(written, bindings)
        try:
            term = op(*operands, **attributes)
        except (TypeError, ValueError, IndexError) as error:
            raise IllTyped(str(error)) from None
        if node.op is ANY_OF:
            bindings[node.attrs["head"].name] = Head(op, term.attrs)
        self._bindings = bindings
        return term

    def _operand(self, written: Term, type: TensorType, bindings: dict[str, Any]) -> Term:
        if not is_variable(written):
            require(written.op is sources.full, "only literals can be made up")
            value = written.attrs.get("value", 1)
            bind_attribute(value, self._p.number(), bindings)
            return ops.full((), _filled(value, bindings), dtype=type.dtype)
        name = written.attrs["name"]
        if name in self._variables and self._variables[name].is_attribute:
            return ops.full((), bindings.setdefault(name, self._p.number()), dtype=type.dtype)
        if name not in bindings:
            bindings[name] = self._leaf(name, type)
        leaf: Term = bindings[name]
        return leaf

    def _leaf(self, name: str, type: TensorType) -> Term:
        way = self._draw.below(12 if self._leaves else 7)
        if way == 11:
            shape = self._draw.of(((), type.shape))
            return ops.full(shape, self._p.number(), dtype=type.dtype)
        if not isinstance(self._rule, Rewrite):
            name = f"{name}{len(self._leaves)}"
        source = sources.weight if way > 4 else sources.input_
        self._leaves.append(source(name=name, dtype=type.dtype, shape=type.shape))
        return self._leaves[-1]

    def _loosely_related(self) -> TensorType:
        """With no operator to go by: like an earlier tensor, or a weight or bias for it."""
        p, draw = self._p, self._draw
        dtype = draw.of((DType.bool, DType.int64, DType.float32)) if draw.one_in(8) else p.dtype
        if not self._leaves:
            return TensorType(dtype, p.shape())
        other: Any = draw.of(self._leaves).shape
        n, last = p.extent(), other[-1:]
        filters = (n, *other[1:2], *p.each(len(other[2:]), 1, 2, 3))
        shapes = (other, other, p.beside(other), last, (*last, n), (n, *last), other[1:2], filters)
        return TensorType(dtype, draw.of((*shapes, other[:1], p.shape(draw.below(5)))))


def _filled(written: Any, bindings: dict[str, Any]) -> Any:
    if isinstance(written, tuple | list):
        return tuple(_filled(each, bindings) for each in written)
    return bindings.get(written.attrs["name"]) if is_variable(written) else written
