"""Follows both ways where the model's Python branches on an integer from data, such as a size.

Python cannot be resumed twice. So a run stops at such a branch, and the model is run again from the
start for each outcome. The graph has all these runs, between marks:

    (the run that stopped)  fork  (the run if true)  otherwise  (the run if false)  join

Each run has sizes of its own, so what PyTorch concludes of them holds in no other. The importer
finds what a run repeats of the one before it, and computes that once.
"""

import builtins
import dataclasses
import dis
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.utils import _pytree as pytree

from eggfuse.frontends.torch.capture import changes, lines
from eggfuse.frontends.torch.capture.isolation import ThisThread
from eggfuse.frontends.torch.capture.places import Memo, Place, same, same_items
from eggfuse.frontends.torch.capture.state import State
from eggfuse.frontends.torch.capture.substitution import Substitution
from eggfuse.frontends.torch.capture.watcher import Line, Watcher
from eggfuse.runtime.errors import CaptureError

_MOST_PATHS = 16
_RAISE = dis.opmap["RAISE_VARARGS"]

_LIBRARY = torch.library.Library("eggfuse", "FRAGMENT")


def _mark(schema: str, fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, fake, "CompositeExplicitAutograd")
    torch.library.register_fake(f"eggfuse::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.eggfuse, name).default


def _token(token: Any, *_: Any) -> Any:
    token.fake_mode.epoch += 1  # or a size that is measured again would be the last run's
    return token.new_empty(())


def _either(_: torch.Tensor, then: list[torch.Tensor], otherwise: list[torch.Tensor]) -> Any:
    measured: dict[tuple[str, str], Any] = {}

    def extent(a: Any, b: Any) -> Any:
        if statically_known_true(a == b):
            return a
        if (key := (str(a), str(b))) not in measured:
            measured[key] = torch.library.get_ctx().new_dynamic_size()
        return measured[key]

    pairs = zip(then, otherwise, strict=True)
    return [a.new_empty(list(map(extent, a.shape, b.shape))) for a, b in pairs]


# A token goes from mark to mark, so that none is dropped as unused.
FORK = _mark("fork(Tensor token, SymBool condition) -> Tensor", _token)
OTHERWISE = _mark("otherwise(Tensor token) -> Tensor", _token)
FAIL = _mark("fail(Tensor token, str error, str message) -> Tensor", _token)
JOIN = _mark("join(Tensor token, Tensor[] then, Tensor[] otherwise) -> Tensor[]", _either)
MARKS = (FORK, OTHERWISE, FAIL, JOIN)


class _Undecided(BaseException):
    """Stops a run. No `except Exception` of the model's catches it."""

    def __init__(self, condition: torch.SymBool, line: Line) -> None:
        self.condition, self.line = condition, line


class _Raised(NamedTuple):
    """A run that ended in one of the model's own `raise` or `assert` statements."""

    error: str
    message: str


class _Outcome(NamedTuple):
    is_true: bool
    line: Line


class Paths:
    def __init__(
        self, call: Callable[[], Any], watcher: Watcher, mode: Substitution, arguments: State
    ) -> None:
        self._call, self._watcher, self._mode, self._arguments = call, watcher, mode, arguments
        self._count = 1
        self._assigned: list[Place] = []  # before the first branch, and so in every run
        self._at_branch: list[Any] | None = None  # what this run had put there by then

    def result(self) -> Any:
        """Calls the model. What it assigns before its first branch is left in place."""
        try:
            return self._run(())
        except _Undecided as undecided:
            condition, line = undecided.condition, undecided.line
        made = self._changes()
        self._assigned = [each.place for each in made]
        values = [place.get() for place in self._assigned]
        changes.undo(made)
        result = self._fork(condition, line, ())
        for place, value in zip(self._assigned, values, strict=True):
            place.set(value)
        return result

    def _run(self, outcomes: Sequence[_Outcome]) -> Any:
        """Runs the model with these outcomes for its first branches. Raises at a further one."""
        pending, here = list(outcomes), ThisThread()
        usual: Any = torch.SymBool.__bool__

        def decide(condition: torch.SymBool) -> bool:
            if not (here and _is_asked_by_the_model() and _is_on_counts(condition)):
                return bool(usual(condition))
            self._watcher.pause()
            try:
                try:
                    return bool(usual(condition))
                except GuardOnDataDependentSymNode:
                    line = self._watcher.line()
                if not pending:
                    raise _Undecided(condition, line)
                if (outcome := pending.pop(0)).line != line:
                    raise _refusal(outcome.line, "it does not come to that line in each run")
                torch._check(condition if outcome.is_true else torch.sym_not(condition))
                if self._at_branch is None:
                    self._at_branch = self._held()
                return outcome.is_true
            finally:
                self._watcher.resume()

        deciding = mock.patch.object(torch.SymBool, "__bool__", decide)
        with deciding, self._mode, self._watcher.watching(sys._getframe()):
            result = self._call()
        if pending:
            raise _refusal(pending[0].line, "it does not come to that line in each run")
        return result

    def _fork(self, condition: torch.SymBool, line: Line, before: Sequence[_Outcome]) -> Any:
        """The model's result, from where a run stopped."""
        self._count += 1
        if self._count > _MOST_PATHS:
            raise _refusal(line, f"there are more than {_MOST_PATHS} ways through it")
        token, results = torch.zeros(()), []
        for is_true in (True, False):
            token = FORK(token, condition) if is_true else OTHERWISE(token)
            results.append(result := self._path([*before, _Outcome(is_true, line)]))
            if isinstance(result, _Raised):
                token = FAIL(token, *result)
        if all(isinstance(each, _Raised) for each in results):
            raise _refusal(line, f"it raises an error either way: {result.message}")
        return _joined(token, results, line)

    def _path(self, outcomes: Sequence[_Outcome]) -> Any:
        stop = result = self._at_branch = None
        try:
            result = self._run(outcomes)
        except _Undecided as undecided:
            stop = undecided.condition, undecided.line
        except Exception as error:
            if not _is_deliberate(error):
                raise
            result = _Raised(type(error).__name__, str(error))
        register_dataclasses(result)
        result = pytree.tree_map(self._mode.stand_in, result)
        self._rewind(result, outcomes[-1].line)
        return self._fork(*stop, outcomes) if stop else result

    def _rewind(self, result: Any, line: Line) -> None:
        """Refuses what a run does besides computing new tensors, which would depend on the way."""
        made, before = self._changes(), {place.identity for place in self._assigned}
        is_kept = same_items(self._at_branch or (), self._held())
        changes.undo(made)
        later = [each.place.path for each in made if each.place.identity not in before]
        if later or not is_kept:
            what = later[0] if later else "its state"
            advice = "if only its first call does so, call it once beforehand"
            raise _refusal(line, f"it changes {what} afterwards ({advice})")
        if self._mode.has_written():
            raise _refusal(line, "it writes to an argument or a buffer")
        if self._mode.shares_memory(pytree.tree_leaves(result)):
            raise _refusal(line, "it may return an argument or a weight itself, not a clone()")

    def _changes(self) -> list[changes.Change]:
        watcher = self._watcher
        made = [
            x for of in (watcher.state, self._arguments) for x in changes.changes_in(of, watcher)
        ]
        changes.forget_stand_ins(watcher.state)
        return [each for each in made if each.is_ours and type(each.place) is not Memo]

    def _held(self) -> list[Any]:
        leaves = pytree.tree_leaves([place.get() for place in self._assigned])
        return [*leaves, *(x._version for x in leaves if isinstance(x, FakeTensor))]


def register_dataclasses(tree: Any) -> None:
    """Export takes apart only the containers that it has been told of."""
    for leaf in pytree.tree_leaves(tree):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            if type(leaf) not in pytree.SUPPORTED_NODES:
                torch.export.register_dataclass(type(leaf))
            register_dataclasses(leaf)


def _refusal(line: Line, reason: str) -> CaptureError:
    return CaptureError(
        f"Cannot capture the model{lines.at(line)}: its Python code depends on a size or an integer"
        f" from data, and {reason}. Use torch.where or torch.cond, or else"
        ' torch.compile(model, backend="eggfuse").'
    )


def _is_on_counts(condition: torch.SymBool) -> bool:
    """A float from data is nothing that a program can test."""
    symbols = free_unbacked_symbols(condition)
    return bool(symbols) and all(each.is_integer for each in symbols)


def _is_asked_by_the_model() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code in (torch.SymInt.__bool__.__code__, torch._assert.__code__):
        frame = frame.f_back
    return lines.is_users(frame.f_code.co_filename)


def _is_deliberate(error: Exception) -> bool:
    """Any other error may be capture's own, which eager would not raise."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_models = lines.is_users(code.co_filename) or code is torch._assert.__code__
    is_built_in = getattr(builtins, type(error).__name__, None) is type(error)
    return is_models and is_built_in and code.co_code[last.tb_lasti] == _RAISE


def _joined(token: torch.Tensor, results: list[Any], line: Line) -> Any:
    for place, each in enumerate(results):
        if isinstance(each, _Raised):
            results[place] = pytree.tree_map_only(torch.Tensor, _unused, results[1 - place])
    (then, structure), (otherwise, other) = map(pytree.tree_flatten, results)
    if structure != other:
        raise _refusal(line, "the results of the two ways differ in structure")
    pairs = {}
    for place, (a, b) in enumerate(zip(then, otherwise, strict=True)):
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            if not same(a, b):
                raise _refusal(line, f"one way returns {_kind(a)} where the other has {_kind(b)}")
        elif (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise _refusal(line, f"one way returns {_kind(a)} where the other has {_kind(b)}")
        else:
            pairs[place] = a, b
    if not pairs:
        raise _refusal(line, "it returns no tensor")
    made = dict(zip(pairs, JOIN(token, *map(list, zip(*pairs.values(), strict=True))), strict=True))
    return pytree.tree_unflatten([made.get(at, x) for at, x in enumerate(then)], structure)


def _unused(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros([0 if free_unbacked_symbols(n) else n for n in x.shape], dtype=x.dtype)


def _kind(x: Any) -> str:
    return f"a {x.dtype} tensor of {x.ndim} axes" if isinstance(x, torch.Tensor) else repr(x)
