"""Watches the model's Python code as it runs, to learn what it reads and what else it does.

It is the thread's profile function, which sees each call of a Python function or a built-in one.
"""

import contextlib
import io
import itertools
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, NoReturn

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from eggfuse.frontends.torch.capture import bytecode, lines
from eggfuse.frontends.torch.capture.state import State
from eggfuse.runtime.errors import CaptureError

Line = tuple[str, int] | None

_TAKE_NAMES = ("getattr", "hasattr", "setattr", "delattr")
_READ_A_NAME = ("__getattr__", "__getattribute__")
_WRITE_A_NAME = (
    *("__setattr__", "__delattr__"),
    *("register_buffer", "register_parameter", "add_module"),
)
_SEEDS = ("manual_seed", "seed", "set_state", "set_rng_state")
_CLOCKS = ("time", "perf_counter", "monotonic", "time_ns", "perf_counter_ns", "now", "today")
_READERS = ("pathlib", "numpy", "torch.serialization", "configparser")
_NOT_STATE = ("logging", "os", "re", "typing", "enum", "inspect", "contextlib", "functools")
_ENVIRONMENT = type(os.environ).__getitem__.__code__


class Watcher:
    def __init__(self, state: State) -> None:
        self.state = state
        self.stored: dict[Any, Line] = {}  # the names that were given to `setattr` and its like
        self.methods_called: dict[int, Line] = {}  # on which of the state's objects
        self.used_files: dict[Line, str] = {}  # with what it did
        self.asked_the_system: list[Line] = []  # for the time, or for entropy
        self.arguments: set[int] = set()  # the ids of those that are tensors
        self.compares_arguments = False  # with `is`
        self.refusal: CaptureError | None = None  # kept, in case the model catches it
        self._outermost: FrameType | None = None
        self._unwatched: FrameType | None = None
        self._is_library: dict[int, tuple[Any, bool]] = {}
        self._shadowed: list[tuple[dict[str, Any], str]] = []  # globals given one of `_BUILT_INS`
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._signals = {
            n for n, x in handlers.items() if callable(x) and x is not signal.default_int_handler
        }
        self._profile = self._event  # one object, so that it can be recognised

    @contextlib.contextmanager
    def watching(self, outermost: FrameType) -> Iterator[None]:
        self._outermost, previous = outermost, sys.getprofile()
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if previous is not None and not callable(previous):  # cProfile's
                previous.enable()
            self._outermost = self._unwatched = None
            self._is_library.clear()
            while self._shadowed:
                namespace, name = self._shadowed.pop()
                del namespace[name]
            self.state.forget_temporaries()
        if self.refusal:
            raise self.refusal

    def pause(self) -> None:
        """For the length of an operator, whose thousands of calls are none of the model's."""
        if sys.getprofile() is not self._profile and not self._unwatched:
            self.state.assume_all_code_runs()  # the model has started a profiler of its own
        sys.setprofile(None)

    def resume(self) -> None:
        frame: FrameType | None = sys._getframe() if self._unwatched else None
        while frame and frame is not self._unwatched:
            frame = frame.f_back
        if frame is None:
            self._unwatched = None
            sys.setprofile(self._profile)

    def needs_values(self) -> None:
        """Capture is raising an error that eager would not. The model must not carry on."""
        self.refusal = self.refusal or CaptureError(
            f"Cannot capture the model{lines.at(self.line())}: {lines.NEEDS_VALUES}"
        )

    def line(self, frame: FrameType | None = None) -> Line:
        return lines.line_of(frame or sys._getframe(), self._outermost)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._unwatched:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
        elif event == "call" and self._signals and self._handles_a_signal(frame):
            self._unwatched = frame  # what it changes is then as if another thread had
        elif event == "call":
            self._calls(frame)
        elif event == "c_call":
            self._calls_built_in(frame, argument)

    def _handles_a_signal(self, frame: FrameType) -> bool:
        """A handler is called with the signal's number, and the frame that it interrupts."""
        given = frame.f_locals.values()
        flat = (x for each in given for x in (each if type(each) is tuple else (each,)))
        return any(
            second is frame.f_back and type(first) is int and first in self._signals
            for first, second in itertools.pairwise(flat)
        )

    def _in_library(self, frame: FrameType) -> bool:
        namespace = frame.f_globals
        if (known := self._is_library.get(id(namespace))) is None:
            known = self._is_library[id(namespace)] = namespace, lines.is_library(namespace)
        return known[1]

    def _calls(self, frame: FrameType) -> None:
        code = frame.f_code
        if self._in_library(frame):
            self._calls_library(frame)
            return
        names = self.state.runs(code, frame.f_globals)
        for name, (function, signs) in _BUILT_INS.items():
            is_used = signs <= names.globals and lines.is_users(code.co_filename)
            if is_used and name not in frame.f_globals:
                frame.f_globals[name] = function
                self._shadowed.append((frame.f_globals, name))
        if names.identities and lines.is_users(code.co_filename):
            pairs = ([id(frame.f_locals.get(name)) for name in x] for x in names.identities)
            self.compares_arguments |= any(map(self.arguments.issuperset, pairs))
        if code.co_name in _READ_A_NAME:
            self.state.reads(_strings_of(frame))
        elif code.co_name in _WRITE_A_NAME:
            for name in _strings_of(frame)[:1]:
                self.stored[name] = self.line(frame.f_back)
        elif "__dict__" in names.attributes and lines.is_users(code.co_filename):
            self._reads_all_at_hand(frame, names)

    def _calls_library(self, frame: FrameType) -> None:
        code, module = frame.f_code, _module(frame)
        package = module.partition(".")[0]
        if code.co_name == "_find_and_load":  # an import
            self._unwatched = frame
        elif module.startswith("torch._higher_order_ops") or code.co_name == "compile_wrapper":
            # Dynamo reads the code of a branch or a loop without running it, and would take this
            # function for more of the model.
            self.state.assume_all_code_runs()
            self._unwatched = frame
            sys.setprofile(None)
        elif module == "torch.random" and code.co_name in _SEEDS:
            self._refuse_seeding(frame)
        elif code.co_name == "_make_data_dependent_error":
            self.needs_values()
        elif code is _ENVIRONMENT:
            environment: Any = os.environ
            key = environment.encodekey(frame.f_locals["key"])
            self.state.reads_entry(environment._data, key, "os.environ")
        elif module == "torch.jit._script" and code.co_name == "__getattr__":
            lines.refuse_torchscript(frame.f_locals["self"])
        elif package in sys.stdlib_module_names and package not in _NOT_STATE:
            self.state.method_runs(frame.f_locals.get("self"), code)

    def _calls_built_in(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _SEEDS and isinstance(owner, torch.Generator):
            self._refuse_seeding(frame)
        elif name == "open" and (
            not self._in_library(frame) or _module(frame).startswith(_READERS)
        ):
            self.used_files[self.line(frame)] = "opens a file"
        elif name == "urandom":
            self.asked_the_system.append(self.line(frame))
        elif name == "__reduce_ex__":  # as in `copy`
            self.state.reads_all_of(owner)
        elif name in _TAKE_NAMES and not frame.f_code.co_filename.startswith(lines.TORCH):
            self._takes_a_name(frame, writes=name in ("setattr", "delattr"))
        elif not self._in_library(frame):
            self._model_calls_built_in(frame, name, owner)

    def _model_calls_built_in(self, frame: FrameType, name: str, owner: Any) -> None:
        if id(owner) in self.state.objects and not isinstance(owner, ModuleType | type):
            self.methods_called[id(owner)] = self.line(frame)
        elif name == "print" or (name == "write" and isinstance(owner, io.IOBase)):
            self.used_files[self.line(frame)] = "prints"
        elif name in _CLOCKS:
            self.asked_the_system.append(self.line(frame))
        elif name in _TAKE_NAMES:  # in one of PyTorch's layers
            self.state.reads(_strings_of(frame))
        elif name == "vars":
            self._reads_all_at_hand(frame, self.state.runs(frame.f_code, frame.f_globals))
        elif name == "next":
            mentioned = self.state.runs(frame.f_code, frame.f_globals).mentions
            for path in self.state.iterators:
                if path.rpartition(".")[2] in mentioned:
                    self._refuse(f"advances the iterator {path}", frame)

    def _takes_a_name(self, frame: FrameType, writes: bool) -> None:
        """The name is a constant, a local string, or else computed where it cannot be seen."""
        local = _strings_of(frame)
        if self._in_library(frame):  # as `dataclasses.asdict` is, whose names are in fields
            fields = (each for each in frame.f_locals.values() if type(each).__name__ == "Field")
            self.state.reads([*local, *(each.name for each in fields)])
            return
        names = self.state.runs(frame.f_code, frame.f_globals)
        if writes:
            for name in (*local, *names.attributes):
                self.stored.setdefault(name, self.line(frame))
        else:
            self.state.probes()
            self.state.reads(local)
        if frame.f_lineno in names.builds_strings:
            self._reads_all_at_hand(frame, names)

    def _reads_all_at_hand(self, frame: FrameType, names: bytecode.Names) -> None:
        named = (frame.f_globals.get(name) for name in names.globals)
        for value in (*frame.f_locals.values(), *named):
            self.state.reads_all_of(value)
            for held in self.state.attributes_of(value, names.attributes):
                self.state.reads_all_of(held)

    def _refuse_seeding(self, frame: FrameType) -> NoReturn:
        self._refuse("seeds a random generator", frame, "Seed it before the call.")

    def _refuse(self, deed: str, frame: FrameType, advice: str = "") -> NoReturn:
        self.refusal = lines.refusal(deed, self.line(frame), advice)
        raise self.refusal


def _isinstance(value: Any, kinds: Any) -> bool:
    """A size that varies is an int to the model, as it is in eager."""
    return isinstance(value, kinds) or (type(value) is torch.SymInt and isinstance(0, kinds))


def _len(value: Any, /) -> Any:
    """Python's own needs a plain int, which a size from data cannot give."""
    if type(value) is FakeTensor and value.ndim and free_unbacked_symbols(value.shape[0]):
        return value.shape[0]
    return len(value)


# What stands in for each, in the globals of code that has these names.
_BUILT_INS = {"isinstance": (_isinstance, {"isinstance", "int"}), "len": (_len, {"len"})}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _strings_of(frame: FrameType) -> list[str]:
    strings = (each for each in frame.f_locals.values() if type(each) is str)
    return [word for each in strings for word in bytecode.words_in(each)]
