"""Checks an accelerator's description: its encodings, and its tile operations' meanings."""

from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from eggfuse import targets
from eggfuse.egraph import interpreter
from eggfuse.egraph.operators import contractions, reductions, sources
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.term import Term
from eggfuse.lower.devices.accelerator import assembly, selection
from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.accelerator.isa import Instruction, InstructionSet
from eggfuse.lower.devices.accelerator.system import System
from eggfuse.lower.devices.accelerator.target import Accelerator
from eggfuse.lower.devices.accelerator.tiles import Finish
from eggfuse.lower.target import Target
from eggfuse.runtime.errors import IllTyped, OptionError
from eggfuse.runtime.types import Array, DType

_FLOAT_TOLERANCE = 1e-5  # of the largest result
_PERSISTENCE = 10


def check_target(target: str | Target, *, examples: int = 25) -> None:
    """Raises `AssertionError`, with a small counterexample, if the description is wrong.

    Every instruction must decode to the fields that it was encoded from. Every finish, with and
    without a bias, after matrix products, convolutions and sums of `examples` random shapes, must
    give on the simulator what its meaning gives on the interpreter.
    """
    machine = targets.get(target) if isinstance(target, str) else target
    if isinstance(machine, System):
        for device in machine.devices.values():
            check_target(device, examples=examples)
        return
    if not isinstance(machine, Accelerator):
        raise OptionError(f"check_target takes an accelerator, and {target!r} has no description")
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        report_multiple_bugs=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def for_all(check: Any, *arguments: Any, times: int = 1) -> None:
        @hypothesis.settings(settings, max_examples=examples * times)
        @hypothesis.given(st.data())
        def holds(data: st.DataObject) -> None:
            check(*arguments, data.draw)

        holds()

    for instruction in machine.language.instructions:
        for_all(_check_encoding, machine.language, instruction)
    for finish in machine.operations.finishes:
        launched: list[Term] = []
        for_all(_check_finish, machine, finish, launched)
        if not launched:  # its `when` may take few shapes
            for_all(_check_finish, machine, finish, launched, times=_PERSISTENCE)
        if not launched:
            raise AssertionError(f"No example reached {finish.name}, so it is unchecked")


def _check_encoding(isa: InstructionSet, instruction: Instruction, draw: Any) -> None:
    values = {
        name: draw(st.integers(field.values.start, field.values.stop - 1), label=name)
        for name, field in instruction.operands.items()
    }
    words = instruction(**values).words
    roads = {
        "its bits": words,
        "a trace": assembly.from_trace(isa, assembly.to_trace(isa, words)),
        "a listing": assembly.assemble(isa, assembly.disassemble(isa, words)),
    }
    for road, returned in roads.items():
        if assembly.decode(isa, returned) != [(instruction, values)]:
            raise AssertionError(
                f"{instruction.name} {values} comes back from {road} as"
                f" {assembly.disassemble(isa, returned)}"
            )


class _Example:
    """Draws the shapes of one use of a finish, and makes values for them."""

    def __init__(self, machine: Accelerator, finish: Finish, draw: Any) -> None:
        self._draw, self._tile = draw, machine.operations.product
        self._random = np.random.default_rng(draw(st.integers(0, 3), label="seed"))
        self.values: dict[Term, Array] = {}
        self.bindings: dict[str, Any] = {}
        pools = selection.pools(finish)
        kinds = ["conv"] if pools else ["matmul", "conv"]
        kinds += ["sum"] * bool(machine.operations.can_add and not finish.parameters and not pools)
        kind = draw(st.sampled_from(kinds), label="kind")
        # Only a row of exactly one block reaches a finish that mixes columns.
        widths = st.integers(1, 3 * self._tile.width) | st.just(self._tile.width)
        width = draw(widths, label="columns")
        if kind == "sum":
            shape = (self._size("rows", 40), width)
            self.bindings = {name: self._operand(name, shape) for name in ("x", "y")}
            self.rule = selection.sum_rule(finish, False, self._tile, machine.launch)
            return
        width = self._matmul(width) if kind == "matmul" else self._conv(width)
        trailing = (1, 1) * (kind == "conv")
        biased = bool(machine.operations.bias) and draw(st.booleans(), label="bias")
        if biased:
            self.bindings["bias"] = self._tensor(
                "bias", self._tile.sum_dtype, (width, *trailing), 5000
            )
        for name, dtype in finish.parameters.items():
            self.bindings[name] = self._parameter(name, dtype, width, finish.shared).reshape(
                (-1, *trailing)
            )
        if pools:
            size, stride = self._size("pool size", 3), self._size("pool stride", 3)
            padding = draw(st.integers(0, size // 2), label="pool padding")
            attributes = {"kind": "max", "size": (size, size), "stride": (stride, stride)}
            self.bindings["pool"] = Head(
                reductions.pool,
                {**attributes, "dilation": (1, 1), "padding": ((padding,) * 2,) * 2},
            )
        self.rule = selection.product_rule(finish, biased, "", self._tile, machine.launch)

    def _size(self, name: str, most: int, least: int = 1) -> int:
        return int(self._draw(st.integers(least, most), label=name))

    def _tensor(self, name: str, dtype: DType, shape: tuple[int, ...], largest: int) -> Term:
        source = sources.input_ if name in ("x", "y") else sources.weight
        term = source(name=name, dtype=dtype, shape=shape)
        self.values[term] = self._random.uniform(-largest, largest, shape).astype(dtype.numpy)
        return term

    def _operand(self, name: str, shape: tuple[int, ...]) -> Term:
        return self._tensor(name, self._tile.operand_dtype, shape, 128)

    def _parameter(self, name: str, dtype: DType, width: int, shared: int) -> Term:
        """For integer sums, scales and shifts that saturate some results and not others."""
        count = -(-width // shared)
        term = self._tensor(name, dtype, (count, 1), 5000)
        if not self._tile.sum_dtype.is_float:
            bits = self._random.uniform(5, 11, (count, 1))
            self.values[term] = (2**-bits if dtype.is_float else bits).astype(dtype.numpy)
        return term.expand((count, shared)).reshape((-1,))[:width]

    def _matmul(self, width: int) -> int:
        batch = (2,) * self._draw(st.booleans(), label="batched")
        rows, depth = self._size("rows", 70), self._size("depth", 5 * self._tile.depth)
        self.bindings["x"] = self._operand("x", (*batch, rows, depth))
        self.bindings["w"] = self._operand("w", (*batch, depth, width))
        self.bindings["contract"] = Head(contractions.matmul, {})
        return width

    def _conv(self, width: int) -> int:
        groups, depth = self._size("groups", 2), self._size("channels", 2 * self._tile.depth)
        geometry = {
            name: (self._size(f"{name} down", most), self._size(f"{name} across", most))
            for name, most in {"taps": 3, "stride": 2, "dilation": 2, "positions": 9}.items()
        }
        taps, positions = geometry.pop("taps"), geometry.pop("positions")
        padding = [(self._size("padding", 2, 0), self._size("padding", 2, 0)) for _ in taps]
        steps = zip(positions, geometry["stride"], taps, geometry["dilation"], strict=True)
        size = [count * stride + (n - 1) * gap for count, stride, n, gap in steps]
        self.bindings["x"] = self._operand("x", (self._size("images", 2), groups * depth, *size))
        self.bindings["w"] = self._operand("w", (groups * width, depth, *taps))
        attributes = {**geometry, "padding": tuple(padding), "groups": groups}
        self.bindings["contract"] = Head(contractions.conv, attributes)
        return groups * width


def _check_finish(machine: Accelerator, finish: Finish, launched: list[Term], draw: Any) -> None:
    example = _Example(machine, finish, draw)
    try:
        meaning, by_device = example.rule.sides(**example.bindings)
    except IllTyped:  # the pooling window is larger than the image
        return
    launch = by_device()
    if launch is None:  # the machine declines this shape, and the host would run it
        return
    launched.append(launch)
    given = ", ".join(f"{term}: {term.type}" for term in example.values)
    try:
        wanted, found = interpreter.evaluate([meaning, launch], example.values)
    except ProgramError as error:
        raise AssertionError(
            f"The commands for {finish.name} are rejected, on {given}. {error}"
        ) from None
    allowed = _FLOAT_TOLERANCE * np.abs(wanted).max() if meaning.dtype.is_float else 0
    wrong = np.argwhere(~(np.abs(wanted.astype(np.float64) - found) <= allowed))
    if len(wrong):
        place = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{finish.name} does not do what its meaning says, on {given}. At {place} the simulator"
            f" gives {found[place]} and the meaning {wanted[place]};"
            f" {len(wrong)} of {wanted.size} differ"
        )
