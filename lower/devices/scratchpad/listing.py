"""Packets as text and as encoded words.

A line is a packet: instructions with `|` between them, each a name and then its result, its
sources and its immediate. `name:` is a label, and `#` starts a comment.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from eggfuse.lower.devices.accelerator import assembly
from eggfuse.lower.devices.accelerator.errors import ProgramError
from eggfuse.lower.devices.scratchpad.cluster import Cluster, Operation
from eggfuse.runtime.types import Array

_SMALL = 1 << 20  # larger immediates are listed in hexadecimal


class Issued(NamedTuple):
    operation: Operation
    registers: Sequence[int]
    immediate: int | str = 0  # or a label


Line = str | Sequence[Issued]  # a label, or a packet


def is_branch(operation: Operation) -> bool:
    return operation.meaning.startswith("branch")


def encode(cluster: Cluster, lines: Iterable[Line]) -> Array:
    labels: dict[str, int] = {}
    flat: list[tuple[Issued, bool]] = []
    for line in lines:
        if not isinstance(line, str):
            flat += [(each, place > 0) for place, each in enumerate(line)]
        elif labels.setdefault(line, len(flat)) != len(flat):
            raise ProgramError(f"The label {line} is defined twice")
    instructions = dict(zip(cluster.operations, cluster.isa.instructions, strict=True))
    words = [np.empty((0, 1), np.uint64)]
    for (operation, registers, immediate), parallel in flat:
        fields = {f"r{at}": number for at, number in enumerate(registers)}
        if isinstance(immediate, str) and immediate not in labels:
            raise ProgramError(f"{operation.name}: there is no label {immediate}")
        if operation.immediate:
            fields["immediate"] = labels[immediate] if isinstance(immediate, str) else immediate
        words.append(instructions[operation](parallel=parallel, **fields).words)
    return np.concatenate(words)


def assemble(cluster: Cluster, text: str) -> Array:
    named = {each.name: each for each in cluster.operations}
    lines: list[Line] = []
    for number, line in enumerate(text.splitlines(), 1):
        *labels, packet = line.partition("#")[0].split(":")
        lines += [label.strip() for label in labels]
        try:
            lines.append([_parse(named, each) for each in packet.split("|") if each.strip()])
        except ValueError as error:
            raise ProgramError(f"Line {number}, {line.strip()!r}: {error}") from None
    return encode(cluster, lines)


def _parse(named: dict[str, Operation], text: str) -> Issued:
    name, *operands = text.replace(",", " ").split()
    if name not in named:
        raise ProgramError(f"there is no instruction {name}")
    operation = named[name]
    form = [each.value for each in operation.registers]
    if len(operands) != len(form) + operation.immediate or any(
        given[0] != letter for given, letter in zip(operands, form, strict=False)
    ):
        wanted = [f"{letter}N" for letter in form] + ["a number"] * operation.immediate
        raise ProgramError(f"{name} takes {', '.join(wanted) or 'no operands'}")
    registers = [int(each[1:]) for each in operands[: len(form)]]
    last = operands[-1] if operation.immediate else "0"
    return Issued(operation, registers, last if is_branch(operation) else int(last, 0))


def spellings(cluster: Cluster, words: Array) -> list[tuple[str, bool, int | None]]:
    """Each instruction's text, whether it joins the one before, and where it may branch to."""
    named = {each.name: each for each in cluster.operations}
    found = []
    for instruction, fields in assembly.decode(cluster.isa, words):
        operation, number = named[instruction.name], fields.get("immediate", 0)
        operands = [
            f"{file.value}{fields[f'r{at}']}" for at, file in enumerate(operation.registers)
        ]
        if is_branch(operation):
            operands.append(f"L{number}")
        elif operation.immediate:
            operands.append(str(number) if abs(number) < _SMALL else hex(number))
        text = f"{operation.name} {', '.join(operands)}".strip()
        found.append((text, bool(fields["parallel"]), number if is_branch(operation) else None))
    return found


def disassemble(cluster: Cluster, words: Array) -> str:
    spelled = spellings(cluster, words)
    targets = {target for _, _, target in spelled}
    lines: list[str] = []
    for place, (text, parallel, _) in enumerate(spelled):
        if place in targets:
            lines.append(f"L{place}:")
        elif parallel and lines:
            lines[-1] += f" | {text}"
            continue
        lines.append(f"    {text}")
    return "\n".join(lines)
