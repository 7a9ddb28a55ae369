"""Makes a sweep's targets, and packs each for the workers."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from eggfuse import targets
from eggfuse.exploration.rows import Row
from eggfuse.exploration.shipping import Shipper
from eggfuse.exploration.tasks import reason
from eggfuse.lower.target import Target
from eggfuse.runtime.errors import OptionError


class Candidate(NamedTuple):
    row: Row  # its name, and a reason if it has no target
    target: Target | None = None
    packed: bytes = b""
    identity: str = ""  # the same in any process, as long as the machine is


def listed(given: Any) -> list[tuple[str | None, Any]]:
    """Each entry, with the user's name for it."""
    if isinstance(given, str | Target) or not isinstance(given, Iterable):
        raise OptionError(f"targets must be a list of candidates, or a dict of them, not {given!r}")
    entries: list[tuple[str | None, Any]] = [
        (str(each), given[each]) if isinstance(given, Mapping) else (None, each) for each in given
    ]
    if not entries:
        raise OptionError("targets is empty: a sweep needs at least one candidate")
    return entries


def made(entries: Iterable[tuple[str | None, Any]], shipper: Shipper) -> Iterator[Candidate]:
    for label, entry in entries:
        recipe = _recipe(entry)
        try:
            target = targets.get(recipe[0], **recipe[1]) if recipe else _described(entry)
            recipe = target.made_by or (target.name, {})
            yield Candidate(_row(label, recipe), target, *_packed(target, shipper))
        except Exception as error:
            recipe = recipe or (getattr(entry, "__name__", repr(entry)), {})
            yield Candidate(_row(label, recipe, reason(error)))


def _recipe(entry: Any) -> tuple[str, Mapping[str, Any]] | None:
    match entry:
        case str():
            return entry, {}
        case [str() as name, Mapping() as parameters]:
            return name, parameters
        case functools.partial(args=[name]) if entry.func is targets.get:
            return name, entry.keywords
    return None


def _described(entry: Any) -> Target:
    target = entry() if callable(entry) else entry
    if not isinstance(target, Target):
        raise OptionError(
            "A candidate is a Target, a name, a pair of a name and a dict of parameters, or a"
            f" function that returns a Target; not {target!r}"
        )
    return target


def _row(label: str | None, recipe: tuple[str, Mapping[str, Any]], why: str | None = None) -> Row:
    name, parameters = recipe
    spelled = ", ".join(f"{key}={value!r}" for key, value in parameters.items())
    return Row(label or (f"{name}({spelled})" if spelled else name), dict(parameters), reason=why)


def _packed(target: Target, shipper: Shipper) -> tuple[bytes, str]:
    try:
        packed, sources = shipper.pack(target)
    except Exception as error:
        if target.made_by is None:
            raise OptionError(
                f"{target.name} cannot be sent to a worker ({reason(error)}). Register it by an"
                " entry point, so that the worker can make it."
            ) from error
        name, parameters = target.made_by
        packed, sources = shipper.pack(functools.partial(targets.get, name, **parameters))
    # A pickle can differ between equal targets, which only costs a result that could be reused.
    recipe = target.made_by, target.name, getattr(target, "host", None)
    described = repr(recipe).encode() if target.made_by else packed
    return packed, hashlib.sha256(described + sources.encode()).hexdigest()
