"""Runs a rule's Python concolically: on numbers that record each decision that is taken on them.

They pass for `int` and `float`, but are neither. So code that needs a real one, as `range` and
`hash` do, has to ask for it, and the run then records that the number had just that value.
"""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from eggfuse.egraph.operators.declare import Traced, require
from eggfuse.egraph.syntax import enrol_handler
from eggfuse.egraph.term import flat
from eggfuse.testing.proofs import formulas as f
from eggfuse.testing.proofs.formulas import FLOAT, INT, TRUTH, Formula, Model, OutOfReach, Truth
from eggfuse.testing.proofs.solver import Solver, Unsolved

T = TypeVar("T")

_MOST_VALUES = 70  # of one number that Python needs the value of: enough for the count of a shift
_RUNS = itertools.count()


class Choice(NamedTuple):
    name: str
    options: int


class Run:
    """A run on plain numbers, which come from a model."""

    def __init__(self, model: Model) -> None:
        self.model = dict(model)

    def size(self, name: str, usual: int = 2) -> Any:
        return self.model.setdefault(name, usual)

    def integer(self, name: str, usual: int = 0) -> Any:
        return self.model.setdefault(name, usual)

    def number(self, name: str, usual: float = 2.0) -> Any:
        return self.model.setdefault(name, usual)

    def choice(self, name: str, options: Sequence[T]) -> T:
        place: int = self.model.setdefault(name, 0)
        return options[place]

    def requires(self, test: Callable[[], bool]) -> bool:
        """A test on whose failure the rule declines, so that there is nothing to prove."""
        return test()


class Path(Run):
    """A run on traced numbers. Any values that meet its `facts` take the same path."""

    def __init__(self, model: Model, given: Sequence[Formula | Choice] = ()) -> None:
        super().__init__(model)
        self.steps: dict[Formula | Choice, None] = dict.fromkeys(given)
        self.known: dict[Formula, Any] = {}  # what equalities have solved for
        self.one_way: set[Formula | Choice] = set()  # steps whose opposites need no run
        self.pinned: dict[Formula, Any] = {}
        self.last_index: tuple[Any, Any, int] = None, None, 0  # and the instruction that took it
        self._before_index: tuple[int, Any, Any] = 0, {}, {}  # before that instruction
        self.tag = next(_RUNS)  # terms are interned by their attributes' text

    @property
    def facts(self) -> tuple[Formula, ...]:
        return tuple(each for each in self.steps if isinstance(each, Formula))

    def size(self, name: str, usual: int = 2) -> Any:
        super().size(name, usual)
        return Integer(self, f.variable(name, INT, "size"))

    def integer(self, name: str, usual: int = 0) -> Any:
        super().integer(name, usual)
        return Integer(self, f.variable(name))

    def number(self, name: str, usual: float = 2.0) -> Any:
        super().number(name, usual)
        return Float(self, f.variable(name, FLOAT))

    def choice(self, name: str, options: Sequence[T]) -> T:
        self.steps[Choice(name, len(options))] = None
        return super().choice(name, options)

    def requires(self, test: Callable[[], bool]) -> bool:
        before = len(self.steps)
        outcome = test()
        self.one_way.update(list(self.steps)[before:] if outcome else ())
        return outcome

    def decide(self, condition: Truth) -> bool:
        if not isinstance(condition, Formula):
            return condition
        outcome = bool(f.value_of(condition, self.model))
        fact = condition if outcome else f.negation(condition)
        assert isinstance(fact, Formula)
        self.steps[fact] = None
        self._learn(fact)
        return outcome

    def pin(self, formula: Any) -> Any:
        """Its value, which from now on is the only one that takes this path."""
        if not isinstance(formula, Formula):
            return formula
        self.pinned[formula] = value = f.value_of(formula, self.model)
        if formula.sort == INT:
            self.decide(f.equal(formula, value))
        elif not self.decide(f.on_floats("==", TRUTH, formula, value)) or value == 0:
            raise OutOfReach("its Python needs the value of a number that may be zero or NaN")
        return value

    def index(self, formula: Any, frame: FrameType) -> int:
        """Its value, for an instruction that needs a real `int`."""
        if self.last_index[1:] != (frame.f_code, frame.f_lasti):
            self._before_index = len(self.steps), dict(self.known), dict(self.pinned)
        self.last_index = formula, frame.f_code, frame.f_lasti
        return int(self.pin(formula))

    def unpin(self, frame: FrameType) -> None:
        """Forgets the values that this instruction asked for, since it made no use of them."""
        if self.last_index[1:] == (frame.f_code, frame.f_lasti):
            count, self.known, self.pinned = self._before_index
            self.steps = dict.fromkeys(list(self.steps)[:count])
            self.last_index = None, None, 0

    def overran(self, error: IndexError) -> None:
        """If the last step was an index that is out of range, so is any that is further out."""
        index, *site = self.last_index
        last: Any = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        if index in self.pinned and site == [last.tb_frame.f_code, last.tb_lasti]:
            value = self.pinned[index]
            if f.equal(index, value) == next(reversed(self.steps)):
                self.steps.popitem()
                self.decide(f.at_most(value, index) if value >= 0 else f.at_most(index, value))

    def divides(self, x: f.Int, divisor: f.Int) -> None:
        """Called at each division, which takes no decision."""

    def resolved(self, formula: Any) -> Any:
        if not isinstance(formula, Formula):
            return formula
        if formula in self.pinned:
            return self.pinned[formula]
        if formula.variables.isdisjoint(self.known):
            return formula
        return f.substituted(formula, self.known)

    def _learn(self, fact: Formula) -> None:
        solved: dict[Formula, Any] = {}
        if fact.op == "==":
            x, value = sorted(fact.args, key=lambda each: not isinstance(each, Formula))
            if not x.args and not isinstance(value, Formula) and value != 0:
                solved = {x: value}
        elif fact.op == "zero":
            for atoms, factor in f.monomials(fact.args[0]):
                if len(atoms) == 1 and not atoms[0].args and abs(factor) == 1:
                    rest = f.minus(atoms[0], f.times(factor, fact.args[0]))
                    if not isinstance(rest, Formula) or atoms[0] not in rest.variables:
                        solved = {atoms[0]: rest}
        if solved:
            self.known = {x: f.substituted(y, solved) for x, y in self.known.items()} | solved


def paths(
    run: Callable[[Path], T], solver: Solver, most_values: int = _MOST_VALUES
) -> Iterator[tuple[Path, T]]:
    """Every path of a function. Between them they hold all values of its numbers."""
    pending = [Path({})]
    while pending:
        path = pending.pop()
        given = len(path.steps)
        yield path, run(path)
        steps = list(path.steps)
        for formula in path.pinned:
            _refuse_endless(path, formula, most_values)
        for at in range(given, len(steps)):
            before, step = steps[:at], steps[at]
            if step in path.one_way:
                continue
            # What was chosen later is chosen afresh, since the options may differ.
            later = {each.name for each in steps[at:] if isinstance(each, Choice)}
            kept = {name: x for name, x in path.model.items() if name not in later}
            if isinstance(step, Choice):
                others = range(step.options - 1, 0, -1)
                pending += [Path({**kept, step.name: x}, [*before, step]) for x in others]
                continue
            opposite = f.negation(step)
            assert isinstance(opposite, Formula)
            facts = [x for x in before if isinstance(x, Formula)]
            found: Any = solver.solve(facts, opposite)
            if found is Unsolved.UNKNOWN:  # products of sizes are easier with most of them fixed
                found = solver.nearest([*facts, opposite], kept)
            if found is None:
                raise OutOfReach("z3 could not tell which sizes take a branch of its Python")
            if isinstance(found, dict):
                pending.append(Path(kept | found, [*before, opposite]))


def _refuse_endless(path: Path, formula: Formula, most: int) -> None:
    tried = sum(x.op == "not" and x.variables == formula.variables for x in path.facts)
    if tried > most:
        names = ", ".join(sorted(formula.variables))
        raise OutOfReach(f"its Python needs the value of {names}, which has too many to try each")


def formula_of(number: Any) -> Any:
    return number.formula if isinstance(number, Number) else number


def plain(value: Any) -> Any:
    """An attribute, with the values that its traced numbers have in their run."""
    if isinstance(value, Number):
        return f.value_of(value.formula, value.path.model)
    return tuple(map(plain, value)) if type(value) in (tuple, list) else value


def _on_values(compute: Callable[..., Any], reflected: bool = False) -> Any:
    """An operation that has no formula."""

    def method(*operands: Any) -> Any:
        if not all(isinstance(each, int | float) for each in operands):
            return NotImplemented
        values = [each.value if isinstance(each, Number) else each for each in operands]
        return compute(*values[:: -1 if reflected else 1])

    return method


def _binary(
    on_integers: Callable[[Path, Any, Any], Any] | None,
    on_floats: Callable[[Path, Any, Any], Any],
    reflected: bool = False,
) -> Any:
    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        path, pair = self.path, (other, self) if reflected else (self, other)
        if on_integers and all(isinstance(each, int) for each in pair):
            operands = [x.formula if isinstance(x, Number) else int(x) for x in pair]
            return _traced(path, on_integers(path, *operands))
        return _traced(path, on_floats(path, *map(_as_float, pair)))

    return method


def _as_float(number: Any) -> Any:
    x = formula_of(number)
    return (
        x
        if isinstance(number, float) and isinstance(x, Formula)
        else f.on_floats("float", FLOAT, x)
    )


def _traced(path: Path, formula: Any) -> Any:
    if not isinstance(formula, Formula):
        return formula
    return (Integer if formula.sort == INT else Float)(path, formula)


def _floor_divide(path: Path, x: f.Int, divisor: f.Int) -> f.Int:
    if not path.decide(f.below(0, divisor)):
        if path.decide(f.equal(divisor)):
            raise ZeroDivisionError("integer division or modulo by zero")
        x, divisor = f.minus(0, x), f.minus(0, divisor)
    path.divides(x, divisor)
    return f.quotient(x, divisor)


def _modulo(path: Path, x: f.Int, divisor: f.Int) -> f.Int:
    return f.minus(x, f.times(divisor, _floor_divide(path, x, divisor)))


def _true_divide(path: Path, x: Any, divisor: Any) -> Any:
    if _compared("==", path, divisor, 0.0):
        raise ZeroDivisionError("division by zero")
    return f.on_floats("/", FLOAT, x, divisor)


_RELATIONS: dict[str, Callable[[Any, Any], Truth]] = {"<": f.below, "<=": f.at_most, "==": f.equal}


def _compared(relation: str, path: Path, a: Any, b: Any) -> bool:
    """Python compares an integer with a float exactly, so that is a question about integers."""
    sides = [x.args[0] if isinstance(x, Formula) and x.op == "float" else x for x in (a, b)]
    if all(x.sort == INT if isinstance(x, Formula) else math.isfinite(x) for x in sides):
        (a, c), (b, d) = ((x, 1) if isinstance(x, Formula) else x.as_integer_ratio() for x in sides)
        return path.decide(_RELATIONS[relation](f.times(a, d), f.times(b, c)))
    return path.decide(f.on_floats(relation, TRUTH, a, b))


def _comparison(relation: str, reflected: bool = False) -> Any:
    return _binary(
        lambda path, a, b: path.decide(_RELATIONS[relation](a, b)),
        lambda path, a, b: _compared(relation, path, a, b),
        reflected,
    )


def _both(on_integers: Any, on_floats: Any) -> tuple[Any, Any]:
    return _binary(on_integers, on_floats), _binary(on_integers, on_floats, reflected=True)


def _arithmetic(name: str, compute: Callable[..., f.Int]) -> tuple[Any, Any]:
    return _both(lambda _, a, b: compute(a, b), lambda _, a, b: f.on_floats(name, FLOAT, a, b))


def _by_value(compute: Callable[..., Any]) -> tuple[Any, Any]:
    return _on_values(compute), _on_values(compute, reflected=True)


class Number(Traced):
    def __init__(self, path: Path, formula: Formula) -> None:
        self.path, self.written = path, formula

    @property
    def formula(self) -> Any:
        return self.path.resolved(self.written)

    @property
    def value(self) -> Any:
        return self.path.pin(self.formula)

    __add__, __radd__ = _arithmetic("+", f.plus)
    __sub__, __rsub__ = _arithmetic("-", f.minus)
    __mul__, __rmul__ = _arithmetic("*", f.times)
    __truediv__, __rtruediv__ = _both(None, _true_divide)
    __floordiv__, __rfloordiv__ = _both(_floor_divide, lambda p, a, b: p.pin(a) // p.pin(b))
    __mod__, __rmod__ = _both(_modulo, lambda p, a, b: p.pin(a) % p.pin(b))
    __lt__, __gt__ = _comparison("<"), _comparison("<", reflected=True)
    __le__, __ge__ = _comparison("<="), _comparison("<=", reflected=True)
    __eq__ = _comparison("==")
    __pow__, __rpow__ = _by_value(operator.pow)
    __and__, __rand__ = _by_value(operator.and_)
    __or__, __ror__ = _by_value(operator.or_)
    __xor__, __rxor__ = _by_value(operator.xor)
    __lshift__, __rlshift__ = _by_value(operator.lshift)
    __rshift__, __rrshift__ = _by_value(operator.rshift)
    __hash__, __int__, __float__ = _on_values(hash), _on_values(int), _on_values(float)
    __floor__, __ceil__ = _on_values(math.floor), _on_values(math.ceil)
    __round__, __trunc__ = _on_values(round), _on_values(math.trunc)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __repr__(self) -> str:
        """Only the tensor language's labels and messages may spell it without its value."""
        if str(sys._getframe(1).f_globals.get("__name__")).startswith(_SPELLERS):
            return f"{self.formula}#{self.path.tag}"
        return repr(self.value)


_SPELLERS = ("eggfuse.egraph.", "eggfuse.runtime.", "eggfuse.rules.equation")


class Integer(Number):
    __class__ = int  # type: ignore[assignment]
    __invert__ = _on_values(operator.invert)

    def __index__(self) -> int:
        return self.path.index(self.formula, sys._getframe(1))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def broadcast(self, other: Any) -> Any:
        a, b = sorted((self.formula, formula_of(other)), key=str)
        if a == b or 1 in (a, b):
            return _traced(self.path, b if a == 1 else a)
        fits = f.disjunction(f.equal(a, 1), f.equal(b, 1), f.equal(a, b))
        require(self.path.decide(fits), "the shapes do not broadcast")
        return _traced(self.path, f.select(f.equal(a, 1), b, a))


class Float(Number):
    __class__ = float  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return _traced(self.path, f.on_floats("negated", FLOAT, self.formula))

    def __abs__(self) -> Any:
        return _traced(self.path, f.on_floats("magnitude", FLOAT, self.formula))


def _unpin_arguments(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """PyTorch asks for an argument's value only to see that it is an integer."""
    for each in flat([*args, *options.values()]):
        if type(each) is Integer:
            each.path.unpin(sys._getframe(2))
    return NotImplemented


enrol_handler(_unpin_arguments)
