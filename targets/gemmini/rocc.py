"""Writes a Gemmini program as a C function of RoCC instructions, for a RISC-V host."""

import re
from collections.abc import Sequence
from typing import Any

_MOVES, _LOOP_ADDRESSES = (1, 2, 3, 14), (10, 11)

_HEAD = """\
/* Call with the launch's memory image, aligned to 64 bytes. */
#define ROCC(funct, rs1, rs2) __asm__ volatile(".insn r 0x7B, 3, " #funct ", x0, %0, %1" \\
    : : "r"((unsigned long)(rs1)), "r"((unsigned long)(rs2)) : "memory")
#define FENCE() __asm__ volatile("fence" : : : "memory")
"""


def c_source(name: str, program: Sequence[Any]) -> str:
    def statement(command: Any) -> str:
        if command == "fence":
            return "FENCE();"
        funct, *values = command
        addresses = 2 if funct in _LOOP_ADDRESSES else funct in _MOVES
        operands = (  # address 0 stands for zeros, or for no matrix
            f"{'memory + ' * (place < addresses and value != 0)}{value:#x}ul"
            for place, value in enumerate(values)
        )
        return f"ROCC({funct}, {', '.join(operands)});"

    body = "".join(f"    {statement(each)}\n" for each in ("fence", *program, "fence"))
    identifier = re.sub(r"\W", "_", name)
    return f"{_HEAD}\nvoid gemmini_{identifier}(char *memory)\n{{\n{body}}}\n"
