"""Reads relocatable object files: 64-bit, little-endian ELF."""

import enum
import struct
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01\x01"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")

ARCHITECTURES = {62: "x86_64", 183: "aarch64", 243: "riscv64"}
UNDEFINED, RESERVED = 0, 0xFF00  # a symbol's section: none, or from here up a special one


class Kind(enum.IntEnum):
    BYTES = 1
    SYMBOLS = 2
    STRINGS = 3
    RELOCATIONS = 4
    ZEROS = 8


class Flag(enum.IntFlag):
    WRITE = 1
    ALLOCATE = 2
    EXECUTE = 4


class Binding(enum.IntEnum):
    LOCAL = 0
    GLOBAL = 1
    WEAK = 2


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    alignment: int
    size: int
    data: bytes = b""
    entry_bytes: int = 0
    relocations: tuple[Relocation, ...] = ()


class Symbol(NamedTuple):
    name: str
    section: int
    offset: int = 0
    size: int = 0
    binding: int = Binding.GLOBAL
    kind: int = 0


class Object(NamedTuple):
    machine: int
    flags: int
    sections: tuple[Section, ...]
    symbols: tuple[Symbol, ...]

    @property
    def imports(self) -> set[str]:
        return {each.name for each in self.symbols if each.name and each.section == UNDEFINED}


def parse(code: bytes) -> Object:
    if not code.startswith(MAGIC):
        raise ValueError("the code is not a 64-bit ELF object")
    _, _, machine, _, _, _, table, flags, *_, count, names = HEADER.unpack_from(code)
    rows = list(SECTION.iter_unpack(code[table : table + count * SECTION.size]))
    contents = [b"" if row[1] == Kind.ZEROS else code[row[4] : row[4] + row[5]] for row in rows]

    def text(strings: int, start: int) -> str:
        return contents[strings][start : contents[strings].index(0, start)].decode()

    symbols: list[Symbol] = []
    relocations: dict[int, tuple[Relocation, ...]] = {}
    for (_, kind, _, _, _, _, link, target, _, _), data in zip(rows, contents, strict=True):
        if kind == Kind.SYMBOLS:
            symbols = [
                Symbol(text(link, name), section, offset, size, *divmod(info, 16))
                for name, info, _, section, offset, size in SYMBOL.iter_unpack(data)
            ]
        elif kind == Kind.RELOCATIONS:
            relocations[target] = tuple(map(Relocation._make, RELOCATION.iter_unpack(data)))
    sections = [
        Section(text(names, name), kind, bits, max(align, 1), size, contents[at], entry)
        for at, (name, kind, bits, _, _, size, _, _, align, entry) in enumerate(rows)
    ]
    for at, some in relocations.items():
        sections[at] = sections[at]._replace(relocations=some)
    return Object(machine, flags, tuple(sections), tuple(symbols))
