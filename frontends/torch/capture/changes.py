"""Finds what a traced call did to Python's state, and sorts it by what can be done about it."""

import dataclasses
import gc
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch.capture import lines
from eggfuse.frontends.torch.capture.assignments import Assignment, Carried, Outline, geometry
from eggfuse.frontends.torch.capture.places import (
    ABSENT,
    ATOMS,
    Entry,
    Memo,
    Place,
    entries,
    same,
    same_entries,
)
from eggfuse.frontends.torch.capture.state import State, generator_state
from eggfuse.frontends.torch.capture.substitution import Substitution, is_stand_in
from eggfuse.frontends.torch.capture.watcher import Line, Watcher

_MOST_SEARCHED = 100_000

Ways = dict[int, tuple[int, pytree.KeyPath]]  # to each part of a call's arguments, by its id


class Change(NamedTuple):
    place: Place
    before: Any
    line: Line
    is_ours: bool  # there is a sign that the call made it, and not another thread


def changes_in(state: State, watcher: Watcher) -> list[Change]:
    """Those that matter: the call's own, and others' to what it may have read."""
    found = []
    for table in list(state.tables.values()):
        now = entries(table.live)
        for key in () if same_entries(now, table.before) else {**table.before, **now}:
            before, after = table.before.get(key, ABSENT), now.get(key, ABSENT)
            if same(before, after):
                continue
            change = _change(table.entry(key), before, state, watcher)
            is_import = before is ABSENT and _is_code(after)
            if table.is_namespace and (is_import or not change.is_ours):
                table.before[key] = after
            elif change.is_ours or state.is_read(table, key):
                found.append(change)
    others = [pair for pair in state.values if not pair[0].holds(pair[1])]
    return found + [_change(*pair, state, watcher) for pair in others]


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType)


def _change(place: Place, before: Any, state: State, watcher: Watcher) -> Change:
    name = place.path.rpartition(".")[2].partition("[")[0]
    is_named = not place.path.endswith("]") and place.key is not None
    is_ours, line = False, None
    if is_named and name in watcher.stored:
        is_ours, line = True, watcher.stored[name]
    elif id(place.holder) in watcher.methods_called:
        is_ours, line = True, watcher.methods_called[id(place.holder)]
    for code, names in () if is_ours else watcher.state.code.values():
        is_stored = name in names.stores if is_named else names.stores_items
        if name in names.mentions and lines.is_users(code.co_filename):
            if is_stored or line is None:
                line = code.co_filename, names.stores.get(name, names.mentions[name])
            if is_ours := is_stored:
                break
    return Change(place, before, line, is_ours or holds_stand_in(place.get(), state.objects))


def lines_storing(attributes: Collection[str], watcher: Watcher) -> Iterator[tuple[str, Line]]:
    yield from ((name, watcher.stored[name]) for name in attributes if name in watcher.stored)
    for code, names in watcher.state.code.values() if attributes else ():
        if lines.is_users(code.co_filename):
            stored = (name for name in attributes if name in names.stores)
            yield from ((name, (code.co_filename, names.stores[name])) for name in stored)


def undo(changes: Sequence[Change]) -> None:
    for change in reversed(changes):
        if change.is_ours:
            change.place.set(change.before)


def holds_stand_in(value: Any, known: Collection[int]) -> bool:
    """The search stops at `known` objects, whose own changes are found one by one."""
    pending, seen = [value], set[int]()
    while pending and len(seen) < _MOST_SEARCHED:
        if is_stand_in(x := pending.pop()):
            return True
        is_end = issubclass(type(x), (type, types.ModuleType, types.FrameType, torch.Tensor))
        if not is_end and id(x) not in seen and id(x) not in known:
            seen.add(id(x))
            is_function = type(x) is types.FunctionType
            pending += (x.__closure__, x.__defaults__) if is_function else gc.get_referents(x)
    return False


def forget_stand_ins(state: State) -> None:
    """A function that remembers its results computes them again when asked."""
    for function in state.memoised:
        if holds_stand_in(gc.get_referents(function), state.objects):
            function.cache_clear()
    state.values = [(x, was) for x, was in state.values if type(x) is not Memo or x.holds(was)]


def refuse_draws(state: State, watcher: Watcher) -> None:
    for generator, path, before in state.generators:
        if generator_state(generator) != before:
            name = path.rpartition(".")[2]
            places = (
                (code.co_filename, names.mentions[name])
                for code, names in watcher.state.code.values()
                if name in names.mentions and lines.is_users(code.co_filename)
            )
            advice = "PyTorch's own random functions are followed."
            raise lines.refusal(f"draws a random number from {path}", next(places, None), advice)


class Effects:
    """Turns changes into assignments, and gathers the values that the program must compute."""

    def __init__(self, state: State, mode: Substitution, changes: Sequence[Change]) -> None:
        self._state, self._mode = state, mode
        self.computed: list[Any] = []
        self.carried_tensors: list[torch.Tensor] = []
        self.replaced: set[int] = set()  # containers that only assigned places held
        self._assigned = {each.place.identity for each in changes}
        read = [each for each in changes if self._is_read(each.place)]
        self._read = [(each.place, self._old(each.before)) for each in read]
        self._read = [pair for pair in self._read if id(pair[0].holder) not in self.replaced]

    @property
    def carried(self) -> Carried:
        """Once the assignments are made, since a tensor that one moves is read."""
        read = self._mode.touched
        found = [geometry(x) if id(x) in read else None for x in self.carried_tensors]
        return Carried(tuple(self._read), tuple(found))

    def can_repeat(self, change: Change) -> bool:
        """It cannot make a new object of a class that it does not know."""
        outline = Outline.of(change.place.get(), self._dry_hole, self._is_new)
        return all(map(self._lasts, outline.constants))

    def to_model(self, changes: Iterable[Change]) -> Iterator[Assignment]:
        for place, _, line, _ in changes:
            if id(place.holder) not in self.replaced:
                yield Assignment(place, self._new(place.get()), line)

    def to_arguments(self, changes: Iterable[Change], ways: Ways) -> Iterator[Assignment]:
        for change in changes:
            place, way = change.place, ways.get(id(change.place.holder))
            if way is None or not self.can_repeat(change):
                raise lines.refusal(f"changes its argument's {place.path}", change.line)
            bare = dataclasses.replace(place, holder=None)
            if isinstance(bare, Entry) and bare.owner is not None:
                bare = dataclasses.replace(bare, owner=True)  # an attribute, of whichever is given
            yield Assignment(bare, self._new(place.get()), change.line, way)

    def moves(self, ways: Ways) -> Iterator[Assignment]:
        """A tensor whose shape is changed in place, or whose `.data` is assigned."""
        for x, data, line in self._mode.moved.values():
            if id(x) in ways or not is_stand_in(x):
                path = self._state.objects.get(id(x), (x, "an argument"))[1]
                place = Place(None if id(x) in ways else x, "data", f"{path}.data")
                outline = Outline(_number(data, self.computed))
                yield Assignment(place, outline, line, ways.get(id(x)))

    def _is_read(self, place: Place) -> bool:
        table = self._state.tables.get(id(place.holder))
        return table is None or self._state.is_read(table, place.key)

    def _is_private(self, value: Any) -> bool:
        """Whether the model can reach it only through places that it assigns."""
        holders = self._state.holders.get(id(value), ())
        return all(each in self._assigned or each[0] in self.replaced for each in holders)

    def _old(self, value: Any) -> Outline:
        def hole(x: Any) -> int | None:
            is_fixed = id(x) in self._mode.read_out or id(x) in self._mode.moved
            if not isinstance(x, torch.Tensor) or is_fixed or not self._is_private(x):
                return None
            return _number(x, self.carried_tensors)

        def opens(x: Any) -> bool:
            if is_private := isinstance(x, tuple) or self._is_private(x):
                self.replaced |= {id(x), id(getattr(x, "__dict__", x))}
            return is_private

        return Outline.of(value, hole, opens)

    def _is_new(self, container: Any) -> bool:
        return id(container) not in self._state.objects or id(container) in self.replaced

    def _dry_hole(self, x: Any) -> int | None:
        return 0 if is_stand_in(x) or any(x is each for each in self.carried_tensors) else None

    def _new(self, value: Any) -> Outline:
        def hole(x: Any) -> int | None:
            if self._dry_hole(x) is None:
                return None
            return _number(self._mode.stand_in(x, follows_moves=False), self.computed)

        return Outline.of(value, hole, self._is_new)

    def _lasts(self, value: Any) -> bool:
        is_constant = isinstance(value, (*ATOMS, torch.Tensor, type, types.ModuleType))
        return is_constant or id(value) in self._state.objects


def _number(x: Any, known: list[Any]) -> int:
    for number, each in enumerate(known):
        if each is x:
            return number
    known.append(x)
    return len(known) - 1


def ways_into(arguments: Sequence[Any]) -> Ways:
    ways: Ways = {}

    def add(value: Any, number: int, path: pytree.KeyPath) -> None:
        ways[id(value)] = number, path
        if not isinstance(value, torch.Tensor):
            ways[id(getattr(value, "__dict__", value))] = number, path
        for key, part in pytree.tree_flatten_with_path(value, lambda x: x is not value)[0]:
            if key:
                add(part, number, (*path, *key))

    for number, argument in enumerate(arguments):
        add(argument, number, ())
    return ways
