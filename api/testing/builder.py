"""Builds a rule's pattern bottom up, from proposed operands and attributes."""

import contextlib
from collections.abc import Sequence
from typing import Any

from eggfuse.egraph import ops
from eggfuse.egraph.draws import Draw
from eggfuse.egraph.operators import sources
from eggfuse.egraph.operators.declare import require
from eggfuse.egraph.patterns import ANY_OF, Head, is_variable
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.term import Operator, Term, subterms
from eggfuse.rules import probes
from eggfuse.rules.equation import Equation, Patterns, Rewrite
from eggfuse.rules.variables import Sort, Variables, bind_attribute
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType, TensorType

_BY_AXIS = {"stride": (2, 1, 3), "dilat": (1, 2, 3), "pad": (0, 1, 2), "kernel": (2, 3, 1)}


class Uneven(Proposer):
    """It often treats image axes differently, since a confusion of two shows only then."""

    def __init__(
        self, draw: Draw, notable: Sequence[float], large: bool = False, rank: int | None = None
    ) -> None:
        super().__init__(draw, notable, large)
        if rank is not None:  # a high one, which leaves room only for short axes
            self.rank = rank
            self._extents = list(draw.of(((2,), (2, 3), (2, 2, 1)) if rank < 8 else ((2,),)))

    def each(self, count: int, *options: int) -> tuple[int, ...]:
        if self.draw.one_in(3):
            distinct = self.draw.shuffled(list(dict.fromkeys(options)))
            return tuple(distinct[axis % len(distinct)] for axis in range(count))
        return super().each(count, *options)

    def attribute_for(self, variables: Variables, name: str) -> Any:
        """For a variable that is no tensor. Its name may say that it has a value for each axis."""
        options = next((x for start, x in _BY_AXIS.items() if start in name), None)
        sort = variables[name].sort
        if sort in (Sort.TUPLE, Sort.ATTRIBUTE) and self.draw.one_in(2 if options else 4):
            return self.each(2, *options or (2, 3, 1))
        return probes.value_of(variables, self, name)


class Builder:
    """Each operator types the variables that it meets first."""

    def __init__(self, rule: Equation, proposer: Uneven) -> None:
        self._rule, self._p, self._draw = rule, proposer, proposer.draw
        self._variables = rule.variables if isinstance(rule, Rewrite) else {}
        self._bindings: dict[str, Any] = {}
        self._made: list[Term] = []
        self._leaves: list[Term] = []

    def bindings(self, rule: Rewrite) -> dict[str, Any]:
        """A first guess at each variable. They need not fit together."""
        draw, patterns = self._draw, self._draw.of((rule.patterns, *rule.spellings))
        native = any(each.native for each in rule.variables.values())
        is_plain = all(x.op is not sources.opaque for x in subterms(patterns))
        way = draw.below(4)
        if is_plain and (native or way < 2):
            with contextlib.suppress(Exception):  # a guess at an attribute may raise anything
                self._build(patterns)
        used = {x.attrs["name"] for x in subterms(patterns) if is_variable(x)}
        for name, (sort, _, _, is_optional) in rule.variables.items():
            if name in self._bindings:
                continue
            if is_optional and name not in used:
                self._bindings[name] = None
            elif sort is not Sort.TENSOR:
                self._bindings[name] = self._p.attribute_for(rule.variables, name)
            elif way == 2 and self._leaves:  # repairs will add the axes that it needs
                self._bindings[name] = self._leaf(name, TensorType(self._p.dtype, self._p.shape(1)))
            else:
                self._bindings[name] = self._leaf(name, self._loosely_related())
        return self._bindings

    def siblings(self) -> list[Term]:
        """Several instances that share some variables, for rules that merge their matches."""
        patterns = self._draw.of(self._rule.spellings)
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
