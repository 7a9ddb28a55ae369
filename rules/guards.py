"""Finds what would get a rule's operands past its guard, by watching what the guard reads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from eggfuse.egraph.operators import sources
from eggfuse.egraph.proposals import Proposer
from eggfuse.egraph.repairs import Edit, Repair, with_rank
from eggfuse.egraph.solving import Bindings, edited
from eggfuse.egraph.term import Term
from eggfuse.runtime.types import DType

# A variable's name, the part of it that was read, and what that was compared or combined with.
Reading = tuple[str, int | str, Any]

_MOST_READINGS = 4
_MOST_TRIED = 40
_LONGEST = 2**20
_DTYPES = tuple(each for each in DType if each is not DType.object)


class _Noting:
    """An extent or an attribute that notes each use of itself."""

    note: Callable[[Any], None]


class _Whole(_Noting, int):
    __hash__ = int.__hash__


class _Real(_Noting, float):
    __hash__ = float.__hash__


def _noting(name: str) -> Callable[[_Noting, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        self.note(other)
        if isinstance(other, _Noting):
            other.note(self)
        result = getattr(int if isinstance(self, int) else float, name)(self, other)
        return _number(result, self.note) if type(result) in (int, float) else result

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv", "mul", "rmul", "add", "sub"):
    setattr(_Noting, f"__{_name}__", _noting(f"__{_name}__"))


def _number(value: float, note: Callable[[Any], None]) -> _Noting:
    made = _Real(value) if isinstance(value, float) else _Whole(value)
    made.note = note
    return made


class _Tensor:
    """Stands for a leaf."""

    def __init__(self, name: str, leaf: Term, log: list[Reading]) -> None:
        self._name, self._leaf, self._log = name, leaf, log

    def __getattr__(self, name: str) -> Any:
        part = {"dtype": "dtype", "is_constant": "source"}.get(name, "shape")
        self._log.append((self._name, part, None))
        if name == "shape":
            return tuple(map(self._extent, range(self._leaf.ndim)))
        return getattr(self._leaf, name)

    def _extent(self, axis: int) -> _Noting:
        extent: Any = self._leaf.shape[axis]
        return _number(extent, lambda other: self._log.append((self._name, axis, other)))


def passes(guard: Callable[..., Any], names: Sequence[str], bindings: Bindings) -> bool:
    try:
        return bool(guard(*(bindings[name] for name in names)))
    except Exception:  # as it may on operands that it was not written for
        return False


def _watched(
    guard: Callable[..., Any], names: Sequence[str], bindings: Bindings
) -> tuple[bool, list[Reading]]:
    log: list[Reading] = []

    def stand_in(name: str, value: Any) -> Any:
        if type(value) in (int, float):
            return _number(value, lambda other: log.append((name, "value", other)))
        return _Tensor(name, value, log) if isinstance(value, Term) else value

    return passes(guard, names, {name: stand_in(name, bindings[name]) for name in names}), log


def past_guard(
    guard: Callable[..., Any], names: Sequence[str], bindings: Bindings, p: Proposer
) -> list[Repair]:
    """Repairs with which the guard passes, or else reads further before it declines."""
    _, log = _watched(guard, names, bindings)
    last = list({each[:2]: each for each in log[::-1]})[:_MOST_READINGS]
    found: list[Repair] = []
    tried = 0
    for name, part in last:
        others = [other for *read, other in log if read == [name, part]]
        for repair in p.draw.shuffled(list(_candidates(bindings, name, part, others, p))):
            is_past, further = _watched(guard, names, edited(bindings, repair))
            if is_past or len(further) > len(log):
                found.append(repair)
                break
            if (tried := tried + 1) > _MOST_TRIED:
                return found
        if len(found) > 1 or (found and isinstance(part, str)):
            break
    return found


def _candidates(
    bindings: Bindings, name: str, part: int | str, others: Sequence[Any], p: Proposer
) -> Iterator[Repair]:
    x = bindings[name]
    leaves = [each for each in bindings.values() if isinstance(each, Term)]
    if part == "source":
        yield (Edit(x, part, sources.input_ if x.is_constant else sources.weight),)
    elif part == "dtype":
        alike = [each for each in leaves if each.dtype is x.dtype and each.op is not sources.full]
        for dtype in _DTYPES:
            yield tuple(Edit(each, part, dtype) for each in alike)
            yield (Edit(x, part, dtype),)
    elif part == "shape":
        for rank in range(6):
            yield from with_rank(x, rank, p.extent) if rank != x.ndim else ()
        yield from ((Edit(x, part, each.shape),) for each in leaves if each.shape != x.shape)
    elif part == "value":
        yield from ((Edit(name, part, n),) for n in _near(others, x if abs(x) < _LONGEST else 1))
        yield from ((Edit(name, part, each),) for each in others if isinstance(each, tuple))
        yield from ((Edit(name, part, float(each)),) for each in others if isinstance(each, float))
    else:
        yield from ((Edit(x, part, n),) for n in _near(others, x.shape[part]) if n >= 0)


def _near(others: Sequence[Any], old: float) -> list[int]:
    """The edges of comparisons with these, and their multiples."""
    numbers = [int(n) for n in others if isinstance(n, int | float) and abs(n) < _LONGEST]
    edges = [edge for n in numbers for edge in (n, n + 1, n - 1, 2 * n, n // (int(old) or 1))]
    return [n for n in dict.fromkeys(edges) if n != old]
