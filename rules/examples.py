"""Reads `examples=`, in any of its forms, as programs on which a rule fires."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from eggfuse.egraph.operators import sources
from eggfuse.egraph.ops.promotion import dtype_named
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.rules.variables import Sort, variables_of
from eggfuse.runtime.errors import RuleError
from eggfuse.runtime.types import DType

Sides = Callable[..., Any]

# Gives the result terms of a model, its arguments and its keywords. A front end enrols it.
_IMPORTERS: list[Callable[..., Sequence[Term]]] = []
_FORMS = (
    "an example is a tuple or dict of tensors, shapes and attributes for the rule's parameters,"
    " or a pair of a model and its arguments"
)
_MOST_READINGS = 256


def enrol_importer(importer: Callable[..., Sequence[Term]]) -> None:
    _IMPORTERS.append(importer)


class Examples:
    """Called with a `Random`, it gives the result terms of one program."""

    def __init__(self, given: Any, sides: Sides | None = None) -> None:
        self._sides = sides
        self._make = given if callable(given) and not hasattr(given, "state_dict") else None
        listed = [] if self._make else self._each(given)
        self._programs = [_imported(*each) for each in listed if _is_model(each)]
        # What the others give the rule's parameters.
        self.bindings = [self._bound(each) for each in listed if not _is_model(each)]

    def __call__(self, random: Random) -> Sequence[Term]:
        if self._make:
            made = self._make(random) if inspect.signature(self._make).parameters else self._make()
            made = list(made) if isinstance(made, Iterator) else made
            terms = list(flat([made]))
            is_program = all(isinstance(each, Term) for each in terms)
            return terms if is_program else Examples(made, self._sides)(random)
        example: Any = random.choice([*self._programs, *self.bindings])
        if not isinstance(example, Mapping):
            return list(example)
        # A guard may ask for a weight, and a plain tensor does not say that it is none.
        share = random.choice((0, 0, 0.5))
        bindings = {
            name: sources.weight(**x.attrs)
            if isinstance(x, Term) and random.random() < share
            else x
            for name, x in example.items()
        }
        return self._left(bindings)

    def for_reverse(self, sides: Sides) -> "Examples | None":
        """A model holds only the left side, but operands suit either."""
        return Examples(self.bindings, sides) if self.bindings else None

    def _left(self, bindings: Mapping[str, Any]) -> list[Term]:
        assert self._sides
        return list(flat([self._sides(**bindings)[0]]))

    def _each(self, given: Any) -> list[Any]:
        """A list holds several examples, and a tuple is one, unless it is only of examples."""
        if isinstance(given, Mapping) or _is_model(given):
            return [given]
        count = len(inspect.signature(self._sides).parameters) if self._sides else 0
        if _is_tensor(given) or (count == 1 and _is_shape(given)):
            return [(given,)]
        if not isinstance(given, list | tuple) or not given:
            raise RuleError(f"{_FORMS}; not {given!r:.80}")
        are_operands = any(_is_tensor(each) or _is_shape(each) for each in given)
        if are_operands and (count != 1 or len(given) == 1):
            return [given]
        return [each for part in given for each in self._each(part)]

    def _bound(self, example: Any) -> dict[str, Any]:
        if self._sides is None:
            raise RuleError("this rule has no parameters, so an example is (model, arguments)")
        signature = inspect.signature(self._sides)
        try:
            is_named = isinstance(example, Mapping)
            bound = signature.bind(**example) if is_named else signature.bind(*example)
        except TypeError as error:
            raise RuleError(f"an example does not fit its parameters: {error}") from None
        bound.apply_defaults()
        given = {k: _leaf(k, x) if _is_tensor(x) else x for k, x in bound.arguments.items()}
        readings = list(itertools.islice(self._readings(given), _MOST_READINGS))
        return next(filter(self._is_sound, readings), readings[0])

    def _readings(self, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """A tuple of ints may be a tensor's shape, or an attribute such as a stride."""
        assert self._sides
        variables = variables_of(self._sides)
        shapes = [k for k, x in given.items() if _is_shape(x) and not variables[k].is_attribute]
        unsure = [name for name in reversed(shapes) if variables[name].sort is Sort.UNSTATED]
        for count in range(len(unsure) + 1):
            for attributes in itertools.combinations(unsure, count):
                yield dict(given) | {
                    name: sources.input_(name=name, dtype=DType.float32, shape=tuple(given[name]))
                    for name in shapes
                    if name not in attributes
                }

    def _is_sound(self, bindings: Mapping[str, Any]) -> bool:
        try:
            read = set(subterms(self._left(bindings)))
        except Exception:  # a wrong reading may raise anything
            return False
        return all(each in read for each in bindings.values() if isinstance(each, Term))


def _leaf(name: str, x: Any) -> Term:
    source = sources.weight if type(x).__name__ == "Parameter" else sources.input_
    return source(name=name, dtype=dtype_named(x.dtype), shape=tuple(x.shape))


def _is_tensor(value: Any) -> bool:
    """Or a NumPy array. A NumPy scalar is a number."""
    return (
        hasattr(type(value), "__len__") and hasattr(value, "dtype") and not isinstance(value, Term)
    )


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(type(n) is int and n >= 0 for n in value)


def _is_model(example: Any) -> bool:
    return isinstance(example, tuple) and len(example) in (2, 3) and callable(example[0])


def _imported(*example: Any) -> Sequence[Term]:
    if not _IMPORTERS:
        raise RuleError("a model can be an example only once eggfuse.rule has been imported")
    return _IMPORTERS[0](*example)
