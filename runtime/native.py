"""Loads object code into this process. It is a small linker, so that running needs no LLVM."""

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from eggfuse.runtime import elf, memory
from eggfuse.runtime.errors import UnsupportedError

_STUB_BYTES = 16  # for each symbol: a jump through its address, then that address
_STUB_ADDRESS = 8
_MOST_BYTES = 2**31


class _Site(NamedTuple):
    """The addresses that a relocation may use."""

    here: int
    target: int
    stub: int  # reaches the target from anywhere in the image
    slot: int  # holds the target's address


class _Field(NamedTuple):
    """Bits to fill in: a value, and where its runs of bits go, as (width, position) pairs."""

    value: Callable[[_Site], int]
    runs: tuple[tuple[int, int], ...]


def _low_bits(scale: int) -> _Field:
    return _Field(lambda site: (site.target & 0xFFF) >> scale, ((12, 10),))


_WORD, _PAGE = ((32, 0),), ((2, 29), (19, 5))
_ABSOLUTE = _Field(lambda site: site.target, ((64, 0),))
_RELATIVE = _Field(lambda site: site.target - site.here, _WORD)

# By architecture: a stub's jump, and the relocations of small position-independent code.
_RELOCATIONS = {
    "x86_64": (
        bytes.fromhex("ff2502000000"),  # jmp *2(%rip)
        {
            1: _ABSOLUTE,
            2: _RELATIVE,
            4: _Field(lambda site: site.stub - site.here, _WORD),
            **dict.fromkeys((9, 41, 42), _Field(lambda site: site.slot - site.here, _WORD)),
        },
    ),
    "aarch64": (
        struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
        {
            257: _ABSOLUTE,
            261: _RELATIVE,
            275: _Field(lambda site: (site.target >> 12) - (site.here >> 12), _PAGE),
            277: _low_bits(0),
            **{kind: _low_bits(scale) for scale, kind in enumerate((278, 284, 285, 286, 299))},
            **dict.fromkeys(
                (282, 283), _Field(lambda site: (site.stub - site.here) >> 2, ((26, 0),))
            ),
            311: _Field(lambda site: (site.slot >> 12) - (site.here >> 12), _PAGE),
            312: _Field(lambda site: (site.slot & 0xFFF) >> 3, ((12, 10),)),
        },
    ),
}


class Library:
    """An object file's functions, which stay mapped as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        parsed = elf.parse(code)
        architecture = elf.ARCHITECTURES.get(parsed.machine, "another architecture")
        if architecture != os.uname().machine or architecture not in _RELOCATIONS:
            raise UnsupportedError(f"Python on {os.uname().machine} cannot run {architecture} code")
        jump, fields = _RELOCATIONS[architecture]
        starts, fixed_bytes, size = _lay_out(parsed)
        if size > _MOST_BYTES:
            raise ValueError(f"the code takes {size} bytes, which is further than it can reach")
        self._pages = pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        base = _address(pages)
        addresses = []
        for number, symbol in enumerate(parsed.symbols):
            if symbol.name and symbol.section == elf.UNDEFINED:
                addresses.append(_imported(symbol.name))
            else:
                addresses.append(base + starts.get(symbol.section, 0) + symbol.offset)
            struct.pack_into("<8sQ", pages, number * _STUB_BYTES, jump, addresses[-1])
        for number, start in starts.items():
            section = parsed.sections[number]
            pages[start : start + len(section.data)] = section.data
            for offset, kind, index, addend in section.relocations:
                if kind not in fields:
                    raise UnsupportedError(f"The code has a relocation of the unknown type {kind}")
                stub, target = base + index * _STUB_BYTES + addend, addresses[index] + addend
                call = stub if parsed.symbols[index].section == elf.UNDEFINED else target
                site = _Site(base + start + offset, target, call, stub + _STUB_ADDRESS)
                _fill(pages, start + offset, fields[kind], site)
        _make_executable(base, fixed_bytes)
        self._addresses = {
            symbol.name: address
            for symbol, address in zip(parsed.symbols, addresses, strict=True)
            if symbol.section in starts
        }

    def address(self, name: str) -> int:
        return self._addresses[name]


def run_once(code: bytes, argument: int) -> None:
    """Calls machine code that needs no linking."""
    with mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
        pages.write(code)
        _make_executable(_address(pages), len(code))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_address(pages))(argument)


def _lay_out(parsed: elf.Object) -> tuple[dict[int, int], int, int]:
    """Each section's start, the end of those that are never written, and the end of all."""
    starts, ends = {}, [len(parsed.symbols) * _STUB_BYTES]
    for flags in (elf.Flag.ALLOCATE, elf.Flag.ALLOCATE | elf.Flag.WRITE):
        end = ends[-1]
        for number, section in enumerate(parsed.sections):
            if section.flags & (elf.Flag.ALLOCATE | elf.Flag.WRITE) == flags:
                starts[number] = memory.aligned(end, max(section.alignment, 64))
                end = starts[number] + section.size
        ends.append(memory.aligned(end, mmap.PAGESIZE))
    return starts, ends[1], ends[2]


def _fill(pages: mmap.mmap, at: int, field: _Field, site: _Site) -> None:
    size = 8 if field is _ABSOLUTE else 4
    word, value = int.from_bytes(pages[at : at + size], "little"), field.value(site)
    for width, position in field.runs:
        mask = (1 << width) - 1
        word = word & ~(mask << position) | (value & mask) << position
        value >>= width
    if value not in (0, -1):
        raise ValueError("the code refers to something that is out of its reach")
    pages[at : at + size] = word.to_bytes(size, "little")


def _address(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def _make_executable(address: int, size: int) -> None:
    """On Arm, this is also when the kernel brings the instruction cache up to date."""
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise UnsupportedError(f"This process may not make memory executable: {reason}")


@functools.cache
def _imported(name: str) -> int:
    """A function of the C library. Python itself is linked with libm."""
    try:
        return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnsupportedError(f"The code calls {name}, which the C library lacks") from None
