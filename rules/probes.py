"""Learns a rule's patterns by calling it on real terms.

Variables alone cannot stand in for tensors where a side reads a shape, or where what a function
builds depends on its operands, as a product with a vector does.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from eggfuse.egraph.draws import Draw
from eggfuse.egraph.interpreter import evaluate
from eggfuse.egraph.matching import matches_in
from eggfuse.egraph.operators import contractions, elementwise, indexing, sources
from eggfuse.egraph.patterns import Head, HeadVariable
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.solving import Bindings, Unmet, edited_leaf, solve
from eggfuse.egraph.syntax import UnknownOperator
from eggfuse.egraph.term import Misfit, Misshapen, Term, flat, in_order, pattern, subterms
from eggfuse.rules.equation import Patterns, Sides, confirms, forced, parameters_of, several
from eggfuse.rules.guards import passes, past_guard
from eggfuse.rules.variables import Sort, Variables
from eggfuse.runtime.errors import RuleError
from eggfuse.runtime.types import DType

_MOST_SPELLINGS = 12
_SOLVED_ONE_IN = 8
_ATTRIBUTE_NAMES = ("dim", "ax", "stride", "pad", "dilat", "group", "shape", "size", "keep", "eps")


class Probe(NamedTuple):
    bindings: dict[str, Any]
    left: tuple[Any, ...]
    right: Any


class LazyHead:
    """Stands for an operator variable, and settles on an operator when it is first applied."""

    def __init__(self, variable: HeadVariable, proposer: Proposer) -> None:
        self.variable, self._proposer = variable, proposer
        self._head: Head | None = None
        self.results: list[Term] = []

    def __call__(self, *operands: Term, **changes: Any) -> Term:
        if self._head is None:
            op = self._proposer.draw.of(self.variable.operators)
            first = op(*operands, **self._proposer.attributes(op, [x.type for x in operands]))
            self._head = Head(op, first.attrs)
        self.results.append(self._head(*operands, **changes))
        return self.results[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def is_misspelling(error: Exception) -> bool:
    """Whether no operands could make the error go away."""
    in_module = isinstance(error, AttributeError) and hasattr(error.obj, "__name__")
    return in_module or isinstance(error, UnknownOperator | NameError | RuleError)


def numbers_in(*functions: Any) -> list[float]:
    """The numbers that these functions mention: the likely edges of a guard."""
    codes = [each.__code__ for each in functions if hasattr(each, "__code__")]
    found: list[Any] = []
    for function in functions:
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # the name is not yet assigned
                found.append(cell.cell_contents)
    for code in in_order(codes, lambda c: [x for x in c.co_consts if isinstance(x, CodeType)]):
        found += flat(code.co_consts)
        for function in functions:
            found += [getattr(function, "__globals__", {}).get(name) for name in code.co_names]
    return sorted({each for each in found if type(each) in (int, float) and abs(each) < 1e38})


def attribute_value(p: Proposer, name: str, sort: Sort) -> Any:
    """A value for an attribute variable, as one of torch's functions might take it."""
    draw = p.draw
    if sort is not Sort.TUPLE and name.startswith(("stride", "dilat", "group")) and draw.below(3):
        return draw.of((1, 1, 2))
    if sort is Sort.ATTRIBUTE:
        sort = draw.of((Sort.INT, Sort.INT, Sort.INT, Sort.INT, Sort.TUPLE, Sort.FLOAT))
        sort = Sort.BOOL if name.startswith(("keep", "is_")) else sort
    if sort is Sort.BOOL:
        return draw.one_in(2)
    if sort is Sort.FLOAT:
        return p.number()
    if sort is Sort.INT:
        return draw.of((p.axis(p.rank), p.axis(p.rank), 1, 2, 0, p.extent()))
    order = tuple(draw.shuffled(range(p.rank)))
    return draw.of((order, p.shape(), p.each(2, 1, 2, 0), order[:2], (-1,), p.shape(1)))


def value_of(variables: Variables, p: Proposer, name: str) -> Any:
    """For a variable that is no tensor."""
    sort, symbol, *_ = variables[name]
    return (
        LazyHead(symbol, p) if isinstance(symbol, HeadVariable) else attribute_value(p, name, sort)
    )


def _bindings(variables: Variables, p: Proposer, trial: int, cubes: bool) -> dict[str, Any]:
    """Tensors whose extents are all equal suit nearly every operator.

    The first trials are matrices in two dtypes, then each mixture of matrices and vectors.
    """
    draw = p.draw
    rank, dtype = draw.of((2, 4, 3, 1)), draw.of((*[DType.float32] * 5, DType.float16))
    p.rank, alike = rank, draw.one_in(2)
    tensors = [name for name, each in variables.items() if each.sort is Sort.TENSOR]
    planned = trial <= 2 ** min(len(tensors), 4)
    if planned:
        p.rank, alike, dtype = 2, True, DType.float16 if trial == 1 else DType.float32
    found: dict[str, Any] = {}
    for name, each in variables.items():
        if each.sort is Sort.TENSOR:
            own = rank if alike else draw.of((rank, 1, 2, rank, 1, 2, 3, 4))
            own = 2 - (max(trial - 1, 0) >> tensors.index(name) & 1) if planned else own
            odd = draw.of((DType.bool, DType.int64)) if not alike and draw.one_in(5) else dtype
            shape = (4,) * own if cubes else p.shape(own)
            found[name] = sources.input_(name=name, dtype=odd, shape=shape)
        else:
            found[name] = value_of(variables, p, name)
    return found


def probes(
    sides: Callable[..., Sides], variables: Variables, errors: list[Exception], trials: int = 60
) -> list[Probe]:
    """The calls that succeeded. It tries harder while there are none."""
    random, notable = Random(0), numbers_in(sides)
    found: list[Probe] = []
    for trial in range(10 * trials):
        if found and trial >= trials and (len(found) > 5 or trial >= 4 * trials):
            break
        cubes = trial < 3 * trials
        p = Proposer(Draw(random), notable, large=not cubes)
        bindings = _bindings(variables, p, trial, cubes)
        if trial >= trials and trial % _SOLVED_ONE_IN == 0:  # its operands are closely linked
            redrawn = functools.partial(value_of, variables, p)
            bindings = dict(solve(lambda x: sides(**x), bindings, p, redrawn) or bindings)
        try:
            left, right = sides(**bindings)
            found.append(Probe(bindings, several(left), right))
        except Exception as error:
            if is_misspelling(error):
                raise
            errors.append(error)
    return found


def narrow_probes(
    sides: Callable[..., Sides], guard: Callable[..., Any] | None, found: Sequence[Probe]
) -> Iterator[Probe]:
    """On the narrow integers that a guard insists on. A sum widens those, and so hides them."""
    names, p = parameters_of(guard), Proposer(Draw(Random(0)))
    if guard is None or any(passes(guard, names, each.bindings) for each in found):
        return

    def attempt(bindings: Bindings) -> None:
        sides(**bindings)
        if not passes(guard, names, bindings):
            raise Unmet(past_guard(guard, names, bindings, p))

    for start in found[:3]:
        if bindings := solve(attempt, start.bindings, p, str, guesses=0):
            wide = {
                name: edited_leaf(x, "dtype", DType.int64)
                for name, x in bindings.items()
                if isinstance(x, Term) and not x.dtype.is_float
            }
            left, right = sides(**bindings)
            probe = Probe(dict(bindings), several(left), right)
            if not passes(guard, names, {**bindings, **wide}) and not _multiplies_vectors(probe):
                yield probe


def sortings(variables: Variables) -> Iterator[Variables]:
    """The ways to read unannotated variables as tensors or attributes, likeliest first."""
    unstated = [name for name, each in variables.items() if each.sort is Sort.UNSTATED]
    named = {name for name in unstated if name.startswith(_ATTRIBUTE_NAMES)}
    flips = (c for n in range(len(unstated) + 1) for c in itertools.combinations(unstated[::-1], n))
    for flipped in itertools.islice(flips, 16):
        yield sorted_as(variables, named ^ set(flipped))


def sorted_as(variables: Variables, attributes: set[str]) -> Variables:
    return {
        name: each._replace(sort=Sort.ATTRIBUTE if name in attributes else Sort.TENSOR)
        if each.sort is Sort.UNSTATED
        else each
        for name, each in variables.items()
    }


def unread(sides: Callable[..., Sides], variables: Variables, found: Sequence[Probe]) -> set[str]:
    """The variables on which no probe's left side depends."""
    names, p = set(variables), Proposer(Draw(Random(0)))
    for probe in found:
        terms = set(subterms(probe.left))
        for name in list(names):
            value = probe.bindings[name]
            if isinstance(value, Term | LazyHead):
                if terms.intersection([value] if isinstance(value, Term) else value.results):
                    names.remove(name)
                continue
            others = [each.bindings[name] for each in found[:8]]
            for other in (*others, attribute_value(p, name, variables[name].sort)):
                try:
                    left = several(sides(**{**probe.bindings, name: other})[0])
                except Misfit as misfit:
                    if any(misfit.use[:2] == (x.op, x.operands) for x in terms):
                        names.discard(name)  # as `groups` is, which suits no other filters
                    continue
                except Misshapen as error:
                    names -= {name} if error.wanted[0] in terms else set()  # as a norm's shape is
                    continue
                except Exception:
                    continue
                if left != probe.left:
                    names.discard(name)
    return names


def spellings(
    sides: Callable[..., Sides],
    variables: Variables,
    found: Sequence[Probe],
    known: Sequence[Patterns],
) -> tuple[Patterns, ...]:
    """`known`, then the forms of left side that they do not match."""
    forms: dict[str, tuple[Patterns, Probe]] = {}
    tensors = [name for name, each in variables.items() if each.sort is Sort.TENSOR]
    for probe in found:
        if {probe.bindings[name] for name in tensors} <= set(subterms(probe.left)):
            roots = _abstracted(variables, probe)
            places = {node: place for place, node in enumerate(subterms(roots))}
            key = repr([(x.op, x.attrs, [places[y] for y in x.operands]) for x in places])
            forms.setdefault(key, (roots, probe))
    chosen = list(known)
    for roots, probe in forms.values():
        if not any(root.operands for root in roots) or len(chosen) == _MOST_SPELLINGS:
            continue
        if (chosen and _promotes(probe)) or any(_covers(x, probe, variables) for x in chosen):
            continue
        if not chosen or not _multiplies_vectors(probe) or _holds(sides, probe):
            chosen.append(roots)
    return tuple(chosen)


def _multiplies_vectors(probe: Probe) -> bool:
    products = [x for x in subterms(probe.left) if x.op is contractions.matmul]
    operands = [_uncast(x) for product in products for x in product.operands]
    return any(x.op is indexing.reshape and x.operands[0].ndim == 1 for x in operands)


def _uncast(term: Term) -> Term:
    return term.operands[0] if term.op is elementwise.cast else term


def _promotes(probe: Probe) -> bool:
    """Whether operands of different dtypes are converted to one. A variable can match the cast."""
    leaves = [each for each in probe.bindings.values() if isinstance(each, Term)]
    casts = [x for x in subterms(probe.left) if x.op is elementwise.cast]
    return bool(casts) and len({x.dtype for x in leaves}) > 1


def _holds(sides: Callable[..., Sides], probe: Probe) -> bool:
    """Whether the sides agree on one set of values, and again with each matrix as a batch.

    `@` treats a vector as a row or a column by its place, so a law of matrices holds for only some
    choices of vectors: `x @ a + x @ b` is not `x @ (a + b)` if `a` is one and `b` is not.
    """
    batched = [
        {**probe.bindings, name: sources.input_(name=name, dtype=x.dtype, shape=(4, *x.shape))}
        for name, x in probe.bindings.items()
        if isinstance(x, Term) and x.ndim > 1
    ]
    return _agree(sides, probe.bindings) is True and False not in [
        _agree(sides, x) for x in batched
    ]


def _agree(sides: Callable[..., Sides], bindings: dict[str, Any]) -> bool | None:
    """None if the sides cannot be compared."""
    random = np.random.default_rng(0)
    leaves: list[Any] = [each for each in bindings.values() if isinstance(each, Term)]
    given = {x: random.uniform(0.5, 3, x.shape).astype(x.dtype.numpy) for x in leaves}
    try:
        left, right = sides(**bindings)
        pairs = list(zip(several(left), several(forced(right)), strict=True))
        foreign = any(x.op is sources.opaque for x in subterms(flat(pairs)))
        if foreign or any(a.type != b.type for a, b in pairs):
            return None
        values = [list(evaluate(pair, given)) for pair in pairs]
    except Exception:
        return None
    return all(np.allclose(a, b, rtol=1e-3) for a, b in values)


def _covers(roots: Patterns, probe: Probe, variables: Variables) -> bool:
    """Whether the patterns match with each variable on its own tensor, or on a cast of it."""
    for match in matches_in(roots, probe.left):
        bound = [
            (match.terms[each.symbol], probe.bindings[name])
            for name, each in variables.items()
            if each.sort is Sort.TENSOR and isinstance(each.symbol, Term)
        ]
        # A cast that the rule writes is not the operand's own, and a guard must not see it.
        written = {match.terms[x.operands[0]] for x in subterms(roots) if x.op is elementwise.cast}
        own = all(given in (x, x if x in written else _uncast(x)) for x, given in bound)
        if own and confirms(roots, probe.left, match):
            return True
    return False


def _abstracted(variables: Variables, probe: Probe) -> Patterns:
    made: dict[Term, Any] = {}
    heads: dict[Term, HeadVariable] = {}
    for name, value in probe.bindings.items():
        if isinstance(value, Term):
            made[value] = variables[name].symbol
        elif isinstance(value, LazyHead):
            heads.update(dict.fromkeys(value.results, value.variable))

    def abstract(term: Term) -> Any:
        if term in made:
            return made[term]
        operands = tuple(map(abstract, term.operands))
        node = heads[term](*operands) if term in heads else pattern(term.op, operands, {})
        # Literals that are equal in a probe may be equal by chance.
        return made.setdefault(term, node) if operands else node

    return tuple(map(abstract, probe.left))
