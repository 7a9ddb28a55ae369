"""A model's programs: one for each state that it is found in, and more for calls that differ.

A main program is captured with the example arguments. A variant is captured with a call that the
main one does not cover: at sizes where the model does something else, or with other strides.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

from eggfuse.frontends.torch.capture import dynamic
from eggfuse.model.arguments import Call, OtherStrides
from eggfuse.model.runner import Runner
from eggfuse.pipeline import COMPILING
from eggfuse.runtime.errors import CaptureError, InputError, UnsupportedError
from eggfuse.runtime.signature import Uncovered

_LOG = logging.getLogger("eggfuse")
# Each may have its own packed weights.
_MOST_PROGRAMS = 32
_MOST_IDLE = 4  # of those for states that the model is not in

# Takes a call, its `dynamic_shapes`, and the runners whose code it may use again.
Compile = Callable[[Call, Any, list[Runner]], Runner]


class StridesError(InputError, RuntimeError):
    """The model fails for an argument's strides. Eager raises RuntimeError for that."""


@dataclasses.dataclass
class Variants:
    main: Runner  # the one that was last right for the model
    shapes: Any
    others: list[Runner] = dataclasses.field(default_factory=list)  # the latest first
    mains: list[Runner] = dataclasses.field(default_factory=list)  # which of them are main ones

    def __iter__(self) -> Iterator[Runner]:
        return iter([self.main, *self.others])

    def covering(self, call: Call, examples: Callable[[], Call], compile: Compile) -> Runner:
        """A program for this call of the model as it now is."""
        with contextlib.suppress(Uncovered):
            self._check(call)
        if found := self._find(call):
            return found
        with COMPILING:
            if found := self._find(call):
                return found
            given = self.main.arguments.as_compiled(*call)
            try:
                self.catch_up(lambda: given if self._types_changed() else examples(), compile)
            except CaptureError:
                if not self.main.compiled.imported.carried:  # which may fit this call alone
                    raise
            try:
                self.main.check(*call)
            except Uncovered as error:
                return self._add(given, error, compile)
            return self.main if self.main.is_current() else self._add(given, None, compile)

    def catch_up(self, examples: Callable[[], Call], compile: Compile) -> Runner:
        """The main program for the model as it now is."""
        for each in (self.main, *self.mains):
            if each.is_current():
                return self._lead(each)
        guards = self.main.compiled.imported.guards
        changed = [each.path for each in guards.differences()] if guards else []
        made = compile(examples(), self.shapes, self._reusable())
        self._announce(
            made,
            f"The model has changed ({', '.join(changed[:3]) or 'its weights'}); compiling again",
        )
        self._lead(made)
        self._forget()
        return made

    def _check(self, call: Call) -> None:
        """The main program says which calls are valid, unless the model now takes other types."""
        try:
            self.main.check(*call)
        except InputError as error:
            if isinstance(error, Uncovered) or not self._types_changed():
                raise

    def _types_changed(self) -> bool:
        guards = self.main.compiled.imported.guards
        return bool(guards and guards.types_changed())

    def _find(self, call: Call) -> Runner | None:
        for each in self:
            if each.covers(*call) and each.is_current():
                return self._lead(each) if each in self.mains else each
        return None

    def _lead(self, runner: Runner) -> Runner:
        if runner is not self.main:
            self.others = [self.main, *(each for each in self.others if each is not runner)]
            self.mains = [self.main, *(each for each in self.mains if each is not runner)]
            self.main = runner
        return runner

    def _add(self, call: Call, why: Uncovered | None, compile: Compile) -> Runner:
        """It keeps as many of the dynamic shapes as it can."""
        made = None
        if self.shapes is not None:
            with contextlib.suppress(CaptureError):  # as for a negative int, which cannot vary
                made = compile(call, dynamic.Loosened(self.shapes), self._reusable())
        if made is None or not made.covers(*call):
            try:
                made = compile(call, None, self._reusable())
            except (CaptureError, UnsupportedError) as error:
                if isinstance(why, OtherStrides):
                    raise StridesError(f"{why}, with which the model fails. {error}") from error
                raise
        what = "strides" if isinstance(why, OtherStrides) else "sizes"
        self._announce(
            made, f"The model's graph is different at these {what}; compiling it for them"
        )
        self.others = [made, *self.others]
        self._forget()
        return made

    def _reusable(self) -> list[Runner]:
        return [each for each in self if not (each.compiled.is_baked and each.weights.changed())]

    def _announce(self, made: Runner, message: str) -> None:
        if not any(made.executable is each.executable for each in self):
            _LOG.warning(message)

    def _forget(self) -> None:
        """Keeps a few for states that the model may return to, as when a flag is toggled."""
        kept, idle = [], 0
        for each in self._reusable():
            guards = each.compiled.imported.guards
            if guards and not guards.hold():
                idle += 1
                if idle > _MOST_IDLE or any(x.is_lasting for x in guards.differences()):
                    continue
            kept += [each] * (each is not self.main)
        self.others = kept[:_MOST_PROGRAMS]
        self.mains = [each for each in self.mains if each in self.others]
