"""What `optimize` returns for an ONNX model: programs for it, and the choice among them."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from operator import ne
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from eggfuse.egraph.term import Term
from eggfuse.frontends import onnx
from eggfuse.frontends.torch.tensors import to_array, to_tensor
from eggfuse.model import onnx_arguments
from eggfuse.model.arguments import Call
from eggfuse.model.module import Optimized
from eggfuse.model.runner import Runner
from eggfuse.model.saving import Targets
from eggfuse.model.variants import COMPILING
from eggfuse.options import Options
from eggfuse.report.profiling import Profile
from eggfuse.report.summary import Report
from eggfuse.runtime import dims
from eggfuse.runtime.errors import CaptureError, InputError
from eggfuse.runtime.types import Array

_LOG = logging.getLogger("eggfuse")
_MOST_KINDS = 4096
_MOST_PROGRAMS = 16  # each has its own packed weights


class _Program(Optimized):
    """One specialisation of the model. It takes tensors of the types that hold the model's."""

    def __init__(
        self, model: onnx.Model, example: Sequence[onnx.Argument] | None, options: Options
    ) -> None:
        found = onnx.import_model(model, example, options.dynamic_shapes)
        if example is None:
            example = [
                np.zeros(list(map(dims.example, x.shape)), x.dtype.numpy)
                for x in found.imported.arguments
                if isinstance(x, Term)
            ]
        super().__init__(found.imported, onnx_arguments.as_tensors(example), {}, options)
        self._source, self._found = model, found
        forms = [*(port.form for port in model.inputs), *found.results]
        self._is_plain = not found.pinned and not any(
            form.is_sequence or form.is_optional or form.element.is_widened for form in forms
        )

    def _with(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> "_Program":
        """For other sizes or another target. Only the shapes of `args` mean anything."""
        pinned, places = self._found.pinned, itertools.count()
        example = pytree.tree_map_only(
            torch.Tensor, lambda x: pinned.get(next(places), to_array(x)), args
        )
        bounds = self._options.dynamic_shapes
        return _Program(self._source, example, dataclasses.replace(options, dynamic_shapes=bounds))

    def _compile(self, call: Call, shapes: Any, known: list[Runner]) -> Runner:
        return self._with(*call, self._options)._runner

    def _names(self) -> tuple[Sequence[str], Sequence[str] | None]:
        is_flat = all(form == onnx.Form(form.element) for form in self._found.results)
        return [
            port.name for port in self._source.inputs
        ], self._source.outputs if is_flat else None

    def _pinned(self) -> Mapping[int, Array]:
        return self._found.pinned

    def _serves(self, tensors: tuple[Any, ...]) -> bool:
        try:
            given = self._runner.arguments.tensors(tensors, {}, {})
        except InputError:
            return False
        pins = self._found.pinned.items()
        return all(to_array(given[place]).tobytes() == value.tobytes() for place, value in pins)


class OptimizedOnnx:
    """Takes the model's inputs in order or by name, as NumPy arrays or as tensors."""

    def __init__(self, source: Any, args: Any, kwargs: Any, options: Options) -> None:
        args = () if args is None else args if isinstance(args, tuple | list) else (args,)
        if not isinstance(kwargs := kwargs or {}, Mapping):
            raise InputError(f"kwargs must be a dict of inputs, not {type(kwargs).__name__}")
        self._model = onnx.Model(source)
        onnx.check_operators(self._model)
        ports, shapes = self._model.inputs, options.dynamic_shapes
        is_fixed = shapes is False
        bounds = onnx_arguments.check_bounds(ports, {} if is_fixed or shapes is None else shapes)
        self._options = dataclasses.replace(options, dynamic_shapes=bounds)
        self._programs: list[_Program] = []
        self._usual: dict[object, _Program] = {}  # for kinds of call that need no conversion
        self._waiting_for = ""
        example = self._checked(args, kwargs) if args or kwargs else None
        if options.calibration is not None:
            batches = [self._batch(number, x) for number, x in enumerate(options.calibration)]
            example = example or batches[0]
            calibration = tuple(map(onnx_arguments.as_tensors, batches))
            self._options = dataclasses.replace(self._options, calibration=calibration)
        if is_fixed or options.target.wants_fixed_sizes:
            self._fix_sizes(example)
        try:
            self._programs = [_Program(self._model, example, self._options)]
        except onnx.NeedsExample as reason:
            self._waiting_for = str(reason)
            _LOG.info("Compiling at the first call, since %s", reason)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return tuple(port.name for port in self._model.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the results, in order."""
        return self._model.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # For a small model, checking and converting would be most of the call.
        kind = None if kwargs else _kind_of(args)
        if usual := self._usual.get(kind):
            if type(args[0]) is torch.Tensor:
                return usual._runner(args, {})
            results = usual._runner(tuple([to_tensor(x, True) for x in args]), {})
            return tuple(map(to_array, results)) if type(results) is tuple else to_array(results)
        program, tensors = self._choose(args, kwargs)
        if kind and program._is_plain and len(args) == len(tensors):
            if len(self._usual) >= _MOST_KINDS:
                self._usual.clear()
            self._usual[kind] = program
        results, forms = program._runner(tensors, {}), program._found.results
        as_tensor = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves((args, kwargs)))
        pairs = zip(results if len(forms) > 1 else [results], forms, strict=True)
        made = tuple(onnx_arguments.as_result(x, form.element, as_tensor) for x, form in pairs)
        return made if len(made) > 1 else made[0]

    @property
    def report(self) -> Report:
        """What was compiled first: kernels, rules and the predicted time."""
        return self._first.report

    def explain(self) -> str:
        """The report as text."""
        return self._first.explain()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel over several calls."""
        program, tensors = self._choose(args, kwargs)
        return program.profile(*tensors)

    def traces(self, /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """Makes a call, and returns each launch of the accelerator as a trace."""
        program, tensors = self._choose(args, kwargs)
        return program.traces(*tensors)

    def save(self, path: str | os.PathLike[str], *, targets: Targets = None) -> None:
        """Writes one file for `eggfuse.load`, as `Optimized.save` does."""
        with COMPILING:
            self._for_saving().save(path, targets=targets)

    def export(
        self, path: str | os.PathLike[str], *, name: str | None = None, targets: Targets = None
    ) -> Path:
        """Writes an .o or .so file and returns its C header's path, as `Optimized.export` does."""
        with COMPILING:
            return self._for_saving().export(path, name=name, targets=targets)

    def _for_saving(self) -> _Program:
        """The most general program, with the others that differ from the first in sizes alone."""

        def key(program: _Program) -> object:
            pins = {place: value.tobytes() for place, value in program._pinned().items()}
            return pins, program._found.imported.argument_structure

        first = self._first
        alike = [each for each in self._programs if key(each) == key(first)]
        # An empty input, such as a cache at the first step, says nothing of the usual sizes.
        if len(alike) == 1 and (grown := self._without_empty_sizes(first)):
            alike.append(first._with(grown, {}, first._options))
        main = max(alike, key=lambda each: len(each._found.imported.ranges))
        main._variants.others = [each._runner for each in alike if each is not main]
        return main

    def _without_empty_sizes(self, program: _Program) -> tuple[Any, ...] | None:
        example, bounds = (
            list(program._runner.arguments.examples()[0]),
            self._options.dynamic_shapes,
        )
        is_grown = False
        for place, (port, x) in enumerate(zip(self._model.inputs, example, strict=True)):
            if isinstance(x, torch.Tensor) and port.shape and not x.numel():
                varies = [isinstance(n, str) and bounds.get(n) != (0, 0) for n in port.shape]
                example[place] = x.new_zeros(list(map(max, x.shape, map(int, varies))))
                is_grown |= example[place].shape != x.shape
        return tuple(example) if is_grown else None

    @property
    def _first(self) -> _Program:
        if not self._programs:
            raise InputError(f"The model needs example inputs, since {self._waiting_for}")
        return self._programs[0]

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[onnx.Argument]:
        ports, bounds = self._model.inputs, self._options.dynamic_shapes
        return onnx_arguments.checked(ports, args, kwargs, bounds)

    def _batch(self, number: int, batch: Any) -> list[onnx.Argument]:
        try:
            return self._checked(batch if isinstance(batch, tuple | list) else [batch], {})
        except InputError as error:
            raise InputError(f"calibration[{number}] does not fit the model: {error}") from None

    def _fix_sizes(self, example: Sequence[onnx.Argument] | None) -> None:
        bounds = dict(self._options.dynamic_shapes)
        for place, port in enumerate(self._model.inputs):
            given = example[place] if example else None
            for axis, name in enumerate(port.shape or ()):
                if isinstance(name, str) and isinstance(given, np.ndarray):
                    bounds[name] = (given.shape[axis],) * 2
                elif isinstance(name, str) and not example and ne(*bounds.get(name, (0, None))):
                    raise InputError(f"The model needs example inputs, to fix the size {name!r}")
        self._options = dataclasses.replace(self._options, dynamic_shapes=bounds)

    def _choose(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[_Program, tuple[Any, ...]]:
        """A program for this call, which is compiled if there is none, and its arguments."""
        arguments = self._checked(args, kwargs)
        tensors = onnx_arguments.as_tensors(arguments)
        program = next((each for each in self._programs if each._serves(tensors)), None)
        if program is None:
            with COMPILING:
                known = (each for each in self._programs if each._serves(tensors))
                program = next(known, None) or self._compile(arguments)
        return program, tensors

    def _compile(self, example: Sequence[onnx.Argument]) -> _Program:
        try:
            program = _Program(self._model, example, self._options)
        except CaptureError as error:
            raise InputError(f"The model cannot run on these inputs: {error}") from error
        if self._programs:
            _LOG.warning("The model's graph is different for these inputs; compiled it for them")
        self._programs = [*self._programs[:1], *self._programs[1:][2 - _MOST_PROGRAMS :], program]
        self._usual = {}
        return program


def _kind_of(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that decides whether a call is valid, if it has only arrays or only plain tensors."""
    kind = type(args[0]) if args else None
    found = [kind]
    for x in args:
        if type(x) is not kind or not (
            kind is np.ndarray or (kind is torch.Tensor and not (x.requires_grad or x.is_nested))
        ):
            return None
        found += x.dtype, x.shape
    return tuple(found) if args else None
