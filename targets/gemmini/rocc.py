"""Writes a Gemmini program as a C function of RoCC instructions, for a RISC-V host."""

import re
from collections.abc import Sequence
from typing import Any

_MOVES = (1, 2, 3, 14)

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
        funct, rs1, rs2 = command
        base = "memory + " if funct in _MOVES and rs1 else ""  # address 0 stands for zeros
        return f"ROCC({funct}, {base}{rs1:#x}ul, {rs2:#x}ul);"

    body = "".join(f"    {statement(each)}\n" for each in ("fence", *program, "fence"))
    identifier = re.sub(r"\W", "_", name)
    return f"{_HEAD}\nvoid gemmini_{identifier}(char *memory)\n{{\n{body}}}\n"
