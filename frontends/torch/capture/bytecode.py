"""Reads off a function's bytecode which names it may read and write."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")

_Span = tuple[tuple[int, int], tuple[int, int]]


class Names(NamedTuple):
    attributes: frozenset[str]  # those that it loads, and every string that could name one
    globals: frozenset[str]
    cells: frozenset[str]
    imports: frozenset[str]
    stores: dict[str, int]  # attributes, globals and cells, each with a line that writes it
    mentions: dict[str, int]  # every name, with the line where it is most likely to be changed
    stores_items: bool
    identities: frozenset[tuple[str, str]]  # the pairs of local variables on either side of `is`
    builds_strings: frozenset[int]  # the lines of the calls whose arguments may compute a name


@functools.lru_cache(4096)
def names_in(code: CodeType, filename: str) -> Names:
    """The same code in two files compares equal, so the file is part of the key."""
    attributes = set(_strings(code.co_consts))
    globals_, cells, imports = set[str](), set[str](), set[str]()
    stores: dict[str, int] = {}
    uses: list[tuple[str, int]] = []
    item_stores, computing = set[int](), set[int]()
    builders: list[_Span] = []
    identities, locals_ = set[tuple[str, str]](), list[str]()
    for each in dis.get_instructions(code):
        kind, name = each.opname, each.argval
        line = (each.positions and each.positions.lineno) or code.co_firstlineno
        if kind == "IS_OP":
            identities |= set(itertools.pairwise(locals_))
        if kind.startswith(("LOAD_FAST", "LOAD_DEREF")):
            locals_ += name if isinstance(name, tuple) else [name]
        elif kind not in ("SWAP", "COPY"):  # as in `a is b is c`
            locals_ = locals_[-1:] if kind.startswith(("IS_OP", "JUMP_IF", "POP_JUMP")) else []
        if _may_build_a_string(each):
            builders.append(_span(each))
        elif kind.startswith("CALL") and builders:
            (start, end), (first, last) = _span(each), builders[-1]
            computing |= {line} if start <= first and last <= end else set()
        if (kind.endswith(("_SUBSCR", "_SLICE")) and kind.startswith(("STORE", "DELETE"))) or (
            kind == "BINARY_OP" and each.argrepr.endswith("=")
        ):
            item_stores.add(line)
        elif kind == "IMPORT_NAME":
            imports.add(name)
        elif kind in _ATTRIBUTE_LOADS or kind.endswith(("_ATTR", "_GLOBAL", "_NAME", "_DEREF")):
            uses.append((name, line))
            if kind.startswith(("STORE", "DELETE")):
                stores.setdefault(name, line)
            if kind in _ATTRIBUTE_LOADS:
                attributes.add(name)
            elif not kind.endswith("_ATTR"):
                (cells if kind.endswith("_DEREF") else globals_).add(name)
        elif kind.startswith("LOAD_FAST") and isinstance(name, str):
            uses.append((name, line))
    uses.sort(key=lambda use: (use[1] in item_stores, -use[1]))
    return Names(
        frozenset(attributes),
        frozenset(globals_),
        frozenset(cells),
        frozenset(imports),
        stores,
        dict(uses),
        bool(item_stores),
        frozenset(identities),
        frozenset(computing),
    )


def _may_build_a_string(instruction: dis.Instruction) -> bool:
    kind = instruction.opname
    if kind in _ATTRIBUTE_LOADS:
        return instruction.argval in ("format", "join", "lower", "replace", "removeprefix")
    return kind.startswith("FORMAT") or (kind == "BINARY_OP" and instruction.argrepr in ("+", "%"))


def _span(instruction: dis.Instruction) -> _Span:
    first, last, start, end = (each or 0 for each in instruction.positions or (0,) * 4)
    return (first, start), (last, end)


def _strings(constants: Any) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield from words_in(each)
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)


def words_in(text: str) -> list[str]:
    """The attributes that a string could name, alone or as a path."""
    words = text.split(".", 8)
    return words if all(word.isidentifier() or word.isdigit() for word in words) else []
