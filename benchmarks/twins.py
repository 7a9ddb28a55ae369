"""Fuzzes the module: a state machine calls and changes an optimized model and its eager twin."""

import argparse
import collections
import copy
import faulthandler
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from torch import Tensor
from torch.export import Dim

import eggfuse
from benchmarks.twin_models import CHANGES, STAGES, WIDTH, build

_EXAMPLE = (2, WIDTH, 6, 4)
_ERROR_MULTIPLE = 32
_MOST_ROWS = 3000

# Each gives the same values in another way, as a view of more memory.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "row-major": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch inside": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "stepped": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "offset": lambda x: torch.cat([x.new_ones(3), x.flatten()])[3:].view(x.shape),
}


def _one(value: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x.put_(torch.randint(x.numel(), ()), torch.tensor(value))


VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "far from zero": lambda x: x + 300,
    "tiny": lambda x: x * 1e-20,
    "outlier": _one(1e7),
    "huge": _one(-3e37),
    "infinity": _one(math.inf),
    "NaN": _one(math.nan),
}


def _entry_point(name: str, model: torch.nn.Module, is_dynamic: bool) -> Callable[[Tensor], Any]:
    if name == "torch.compile":
        torch.compiler.reset()
        return torch.compile(model, backend="eggfuse", dynamic=is_dynamic or None)
    shapes = ({0: Dim.AUTO, 2: Dim.AUTO},) if is_dynamic else None
    function = model if name == "optimize" else lambda x: model(x)
    return eggfuse.optimize(function, (torch.zeros(_EXAMPLE),), dynamic_shapes=shapes)


def _worst(x: Tensor) -> Tensor:
    """Of each sample."""
    return x.abs().nan_to_num(0, 0, 0).amax((1, 2, 3), keepdim=True)


def assert_as_good(got: Tensor, eager: Tensor, exact: Tensor, nudged: Tensor) -> None:
    """The error that a sample may have is eager's own, or what rounding its input would cause."""
    assert got.isfinite()[eager.isfinite() & exact.isfinite()].all(), "It overflows; eager does not"
    assert not got.isfinite()[eager.isnan() & exact.isnan()].any(), "It hides a NaN"
    usual = _worst(eager - exact) + _worst(nudged - exact) + _worst(exact) * 2**-23 + 2**-126
    is_comparable = (eager.isfinite() == exact.isfinite()).all((1, 2, 3), keepdim=True)
    multiple = (_worst(got - exact) / usual)[is_comparable]
    assert (multiple <= _ERROR_MULTIPLE).all(), f"Its error is {multiple.max():.0f} times the usual"


def _memory(x: Tensor) -> Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


def _placing(y: Tensor, x: Tensor) -> tuple[Any, ...]:
    strides = [step for extent, step in zip(y.shape, y.stride(), strict=True) if extent > 1]
    return y.dtype, y.shape, strides, y.untyped_storage() is x.untyped_storage()


class Twins(stateful.RuleBasedStateMachine):
    done: ClassVar[collections.Counter[str]] = collections.Counter()

    @stateful.initialize(
        stages=st.lists(st.sampled_from(list(STAGES)), min_size=1, max_size=4),
        entry=st.sampled_from(["optimize", "closure", "torch.compile"]),
        is_dynamic=st.booleans(),
    )
    def start(self, stages: Sequence[str], entry: str, is_dynamic: bool) -> None:
        self.model, self.twin = build(stages), build(stages)
        self.takes_any_size = is_dynamic or entry == "torch.compile"
        self.earlier: list[tuple[Tensor, Tensor]] = []
        try:
            with torch.no_grad():
                build(stages)(torch.zeros(_EXAMPLE))
        except RuntimeError:
            hypothesis.reject()
        self.fast = _entry_point(entry, self.model, is_dynamic)
        self.done[entry] += 1

    @stateful.rule(change=st.sampled_from(list(CHANGES)), stage=st.integers(0, 3))
    def change(self, change: str, stage: int) -> None:
        for model in (self.model, self.twin):
            torch.manual_seed(stage)
            with torch.no_grad():
                CHANGES[change](model[stage % len(model)])
        self.done["changes"] += 1
        self.call(_EXAMPLE[0], _EXAMPLE[2], "row-major", "normal", stage)

    @stateful.rule(
        batch=st.integers(1, 5),
        rows=st.sampled_from([1, 2, 6, 7, 33, 200, _MOST_ROWS]),
        layout=st.sampled_from(list(LAYOUTS)),
        values=st.sampled_from(list(VALUES)),
        seed=st.integers(0, 9),
    )
    @torch.no_grad()
    def call(self, batch: int, rows: int, layout: str, values: str, seed: int) -> None:
        torch.manual_seed(seed)
        shape = (batch, WIDTH, rows, _EXAMPLE[3]) if self.takes_any_size else _EXAMPLE
        x, arrange = VALUES[values](torch.randn(shape)), LAYOUTS[layout]
        ours, theirs = arrange(x.clone()), arrange(x.clone())
        nudge = 1 + torch.randn(shape, dtype=torch.float64) * 2**-23
        references = [copy.deepcopy(self.twin).double() for _ in range(2)]
        try:
            want = self.twin(theirs)
        except RuntimeError:  # as for a view that the strides do not allow
            with pytest.raises(RuntimeError):
                self.fast(ours)
            self._take_state()
            self.done["errors"] += 1
            return
        got = self.fast(ours)
        assert _placing(got, ours) == _placing(want, theirs)
        torch.testing.assert_close(*map(_memory, (ours, theirs)), rtol=0, atol=0, equal_nan=True)
        exact = references[0](arrange(x.double()))
        assert_as_good(got, want, exact, references[1](arrange(x * nudge)))
        if values == "normal" and rows < _MOST_ROWS:
            torch.testing.assert_close(*map(_state, (self.model, self.twin)), rtol=0, atol=1e-3)
        self._take_state()
        if isinstance(self.fast, eggfuse.Optimized):
            self._settles(arrange(x.clone()))
        self.earlier = [*self.earlier[-2:], (got, got.clone())]
        self.done["calls"] += 1

    @stateful.invariant()
    def earlier_results_stay(self) -> None:
        for result, values in self.earlier:
            torch.testing.assert_close(result, values, rtol=0, atol=0, equal_nan=True)

    def _settles(self, x: Tensor) -> None:
        """Guards that never held would give right answers, by capturing at every call."""
        self.fast(x)
        with mock.patch(
            "eggfuse.model.compiling.capture", side_effect=AssertionError("captured again")
        ):
            self.fast(x)
        self._take_state()

    def _take_state(self) -> None:
        """Or else rounding errors would build up from call to call."""
        for ours, theirs in zip(self.model, self.twin, strict=True):
            theirs.running = ours.running.clone()
            theirs.last = None if ours.last is None else ours.last.clone()


def _state(model: Any) -> list[Any]:
    return [(stage.running, stage.last) for stage in model]


def run(models: int, steps: int, seed: int, shrinks: bool = False) -> collections.Counter[str]:
    """Returns counts of what was done."""
    Twins.done.clear()
    settings = hypothesis.settings(
        max_examples=models,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(hypothesis.seed(seed)(lambda: Twins()), settings=settings)
    return Twins.done.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=300)
    parser.add_argument("--steps", type=int, default=20, help="calls and changes for each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="look for the shortest failure")
    options = parser.parse_args()
    faulthandler.enable()
    logging.getLogger("eggfuse").setLevel(logging.ERROR)
    print(dict(run(options.models, options.steps, options.seed, options.shrink)))


if __name__ == "__main__":
    main()
