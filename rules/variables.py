"""What a rule's parameters stand for, and how a match gives them values."""

import enum
import inspect
import itertools
import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from eggfuse.egraph.operators import sources
from eggfuse.egraph.patterns import ANY_OF, HeadVariable, Match, is_variable, variable
from eggfuse.egraph.term import Term, flat
from eggfuse.runtime.types import DType

Bindings = Mapping[str, Any]

_MOST_GUESSES = 400
_SPELLED_OUT = (2, 3, 0.5, -0.5, -1, -2)  # powers that leave no literal of their own


class Sort(enum.Enum):
    UNSTATED = enum.auto()  # until its use shows whether it is a tensor
    TENSOR = enum.auto()
    HEAD = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    BOOL = enum.auto()
    TUPLE = enum.auto()
    ATTRIBUTE = enum.auto()  # of any of those four sorts


class Variable(NamedTuple):
    sort: Sort
    symbol: Term | HeadVariable  # what stands for it in a pattern
    native: bool  # annotated in the tensor language's own types
    is_optional: bool = False  # annotated `Term | None`: the rule also has a pattern without it

    @property
    def is_attribute(self) -> bool:
        return self.sort not in (Sort.UNSTATED, Sort.TENSOR, Sort.HEAD)


Variables = Mapping[str, Variable]

_SORTS = {int: Sort.INT, float: Sort.FLOAT, bool: Sort.BOOL}
_SORTS |= dict.fromkeys((tuple, list, Sequence), Sort.TUPLE)


def variables_of(sides: Callable[..., Any]) -> dict[str, Variable]:
    found = {}
    for name, parameter in inspect.signature(sides, eval_str=True).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"each variable needs a name of its own, so *{name} cannot be one")
        annotation = parameter.annotation
        origin = typing.get_origin(annotation)
        if origin is Annotated:
            head = HeadVariable(name, tuple(flat(annotation.__metadata__)))
            found[name] = Variable(Sort.HEAD, head, True)
        elif annotation == Term | None:
            found[name] = Variable(Sort.TENSOR, variable(name), True, True)
        else:
            is_tensor = annotation is Term or getattr(annotation, "__name__", "") == "Tensor"
            sort = Sort.TENSOR if is_tensor else _SORTS.get(origin or annotation, Sort.UNSTATED)
            found[name] = Variable(sort, variable(name), annotation is Term)
    return found


def bound_by(match: Match, variables: Variables) -> dict[str, Any]:
    """The values that the pattern itself points at. Attributes are as operators hold them."""
    bindings: dict[str, Any] = {name: None for name, x in variables.items() if x.is_optional}
    for node, term in match.terms.items():
        if is_variable(node):
            name = node.attrs["name"]
            if not variables[name].is_attribute:
                bindings[name] = term
            elif term.op is sources.full and not term.shape:
                bindings[name] = term.attrs["value"]
        elif node.op is ANY_OF:
            bindings[node.attrs["head"].name] = match.heads[node]
        else:
            for name, value in node.attrs.items():
                bind_attribute(value, match.heads[node].attrs.get(name), bindings)
    return bindings


def bind_attribute(written: Any, found: Any, bindings: dict[str, Any]) -> None:
    if is_variable(written):
        bindings.setdefault(written.attrs["name"], found)
    elif isinstance(written, tuple | list) and isinstance(found, tuple):
        for pair in zip(written, found, strict=False):
            bind_attribute(*pair, bindings)


def guesses(match: Match, variables: Variables) -> Iterator[dict[str, Any]]:
    """Bindings to try, likeliest first, with attributes as torch's functions take them.

    Operators hold attributes in a form of their own: `x.transpose(a, b)` keeps only an order of
    axes. So the values are guessed from all that the match holds, and the rule confirms them.
    """
    direct = bound_by(match, variables)
    names = [name for name, each in variables.items() if each.is_attribute]
    held = [value for head in match.heads.values() for value in head.attrs.values()]
    held += [x.attrs["value"] for x in match.terms.values() if x.op is sources.full]
    held += [each for x in held if isinstance(x, sources.Foreign) for each in _arguments(x)]
    rank = max(term.ndim for term in match.terms.values())
    pool = [*range(rank), *held, *flat(held), *range(-rank, 0), False, True]
    literals = [x.attrs["value"] for x in match.terms.values() if x.op is sources.full]
    computed = [each for value in dict.fromkeys(literals) for each in _sources_of(value)]
    computed += _SPELLED_OUT
    # A norm is told the extents of its axes.
    reducing = [x for x in match.terms.values() if "axes" in x.attrs]
    extents = [tuple(x.operands[0].shape[axis] for axis in x.attrs["axes"]) for x in reducing]
    options = []
    for name in names:
        is_number = variables[name].sort in (Sort.INT, Sort.FLOAT)
        likely = [direct[name], *pool] if name in direct else pool + computed * is_number
        likely += extents
        forms = (form for x in likely for form in _forms(x))
        fitting = (form for x in forms for form in _as_sort(x, variables[name].sort))
        options.append(list({repr(each): each for each in fitting}.values()))
    # In order of how far they stray, so that one wrong variable does not use up the allowance.
    picks = (pick for total in range(sum(map(len, options)) + 1) for pick in _picks(options, total))
    for pick in itertools.islice(picks, _MOST_GUESSES):
        yield {**direct, **dict(zip(names, pick, strict=True))}


def _sources_of(value: Any) -> list[Any]:
    """What a rule may have computed a literal from, as in `-c`, `1 / c`, `2**k` or `2**k - 1`."""
    if not isinstance(value, int | float) or not 0 < abs(value) < math.inf:
        return []
    logarithms = (math.log2(each) for each in (abs(value), abs(value) + 1))
    powers = [sign * int(each) for each in logarithms if each.is_integer() for sign in (1, -1)]
    return [*powers, -value, 1 / value, value - 1, value + 1]


def _arguments(call: sources.Foreign) -> Sequence[Any]:
    return call.use[1] if isinstance(call.use, tuple) else ()


def _picks(options: Sequence[Sequence[Any]], total: int) -> Iterator[tuple[Any, ...]]:
    """One of each list, at places that add up to `total`."""
    if not options:
        yield from [()] * (total == 0)
        return
    for place, first in enumerate(options[0][: total + 1]):
        for rest in _picks(options[1:], total - place):
            yield (first, *rest)


def _forms(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple) and value and all(isinstance(each, tuple) for each in value):
        yield from _forms(tuple(pair[0] for pair in value if pair))  # padding, as convolution's
        yield tuple(flat(value[::-1]))  # and as `pad`'s
    elif isinstance(value, tuple):
        yield from (*value, value) if len(value) == 1 else (value, *value[:1])
    elif isinstance(value, float) and abs(value) < 3e38 and float(np.float32(value)) == value:
        yield from (float(str(np.float32(value))), value)  # 0.1 as it was written, not as stored
    elif isinstance(value, int | float | str | DType):
        yield value


def _as_sort(value: Any, sort: Sort) -> list[Any]:
    """The value as one of this sort, if it can be."""
    if sort is Sort.INT and type(value) is float and value.is_integer():
        return [int(value)]
    wanted = {Sort.INT: (int,), Sort.FLOAT: (float, int), Sort.BOOL: (bool,), Sort.TUPLE: (tuple,)}
    return [value] if type(value) in wanted.get(sort, (type(value),)) else []
