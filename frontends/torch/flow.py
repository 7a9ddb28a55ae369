"""Imports PyTorch's control flow, and the Python numbers that a model computes from its data."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from eggfuse.egraph import ops, regions
from eggfuse.egraph.graph import Origin
from eggfuse.egraph.ops.random import Generator
from eggfuse.egraph.regions import Body
from eggfuse.egraph.term import Term, flat
from eggfuse.runtime.dims import Expr
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType, Kind

ITEM = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_ON_NUMBERS: dict[Any, Callable[..., Term]] = {
    **{
        getattr(operator, name): getattr(ops, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{each: each for each in (operator.and_, operator.or_, operator.floordiv, operator.mod)},
    torch.sym_not: operator.invert,
    torch.sym_min: ops.minimum,
    torch.sym_max: ops.maximum,
}


def number(target: Any, args: Sequence[Any]) -> Term:
    """A Python int or bool that comes from data, as a term with no axes."""
    if target in ITEM and args[0].dtype.kind in (Kind.INTEGER, Kind.BOOL):
        x: Term = args[0].reshape(())
        return x if x.dtype is DType.bool else x.to(DType.int64)
    if target in _ON_NUMBERS and all(isinstance(each, Term | Expr | int) for each in args):
        operands = list(map(_as_term, args))
        divides = target in (operator.floordiv, operator.mod)
        may_raise = divides and not (isinstance(args[1], int) and args[1])
        is_logic = target in (operator.and_, operator.or_, torch.sym_not)
        wanted = DType.bool if is_logic else DType.int64
        if not may_raise and all(each.dtype is wanted for each in operands):
            return _ON_NUMBERS[target](*operands)
    raise NotImplementedError("its value depends on data")


def _as_term(value: Any) -> Term:
    if isinstance(value, int | Expr):
        return ops.to(value, DType.bool if isinstance(value, bool) else DType.int64)
    if not isinstance(value, Term):
        raise NotImplementedError("it passes on something other than real tensors and integers")
    return value


@dataclass(frozen=True)
class Flow:
    """Each method that is named after a higher-order operator takes that one's arguments."""

    read: Callable[[fx.GraphModule, Sequence[Any]], Body]
    origins: Mapping[Term, Origin]
    random: Generator | None  # if a body draws from it

    def translate(self, name: str, args: Sequence[Any]) -> Body:
        outer = {each for each in flat(args) if isinstance(each, Term)}
        try:
            found: Body = getattr(self, name)(outer, *args)
        except IllTyped as error:
            raise NotImplementedError(str(error)) from error
        return found

    def cond(
        self, outer: set[Term], condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]
    ) -> Body:
        bodies = self._body(then, operands), self._body(otherwise, operands)
        return regions.branch(_as_term(condition), *bodies, outer, self.origins)

    def while_loop(
        self, outer: set[Term], test: Any, turn: Any, initial: Sequence[Any], fixed: Sequence[Any]
    ) -> Body:
        def step(carried: list[Term]) -> Body:
            counted = carried[len(start) :]
            with self._in_turn(*counted):
                done = self._body(turn, [*carried[: len(start)], *fixed])
                again = self._body(test, [*done.results, *fixed])
            results = [*again.results, *done.results, *(each + 1 for each in counted)]
            return Body(results, [*done.effects, *again.effects])

        start, counter = list(map(_as_term, initial)), [_as_term(0)] if self.random else []
        (go,), effects = self._body(test, [*start, *fixed])
        looped = regions.loop(go, [*start, *counter], step, outer, self.origins)
        return Body(looped.results[: len(start)], [*effects, *looped.effects])

    def scan(
        self, outer: set[Term], turn: Any, initial: Sequence[Any], xs: Any, fixed: Sequence[Any]
    ) -> Body:
        sequences = list(map(_as_term, xs))

        def step(carried: list[Term], at: Term) -> Body:
            rows = [regions.row(x, at) for x in sequences]
            with self._in_turn(at):
                return self._body(turn, [*carried, *rows, *fixed])

        start = list(map(_as_term, initial))
        return regions.scan(sequences[0].shape[0], start, step, outer, self.origins)

    def map_impl(self, outer: set[Term], turn: Any, xs: Any, fixed: Sequence[Any]) -> Body:
        return self.scan(outer, turn, [], xs, fixed)

    def _in_turn(self, *turn: Term) -> contextlib.AbstractContextManager[None]:
        return self.random.in_turn(*turn) if self.random else contextlib.nullcontext()

    def _body(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Body:
        results, effects = self.read(module, arguments)
        return Body(list(map(_as_term, flat([results]))), effects)


def is_flow(target: Any) -> bool:
    names = ("cond", "while_loop", "scan", "map_impl")
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in names


def draws(node: fx.Node) -> bool:
    """Whether it may draw random numbers, itself or in a body."""
    named = [each.target for each in node.all_input_nodes if each.op == "get_attr"]
    held = [operator.attrgetter(str(name))(node.graph.owning_module) for name in named]
    inner = (x for body in held if isinstance(body, fx.GraphModule) for x in body.graph.nodes)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or any(map(draws, inner))
