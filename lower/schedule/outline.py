"""Spells a schedule's loop nest as indented lines, in the indices of the kernel's formula."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from eggfuse.egraph.formula import Node, Read, Reduce, extent
from eggfuse.runtime import dims
from eggfuse.runtime.dims import Dim, Symbol

Block: TypeAlias = "str | Sequence[Block]"


def lines(*blocks: Block) -> list[str]:
    """A line that ends in a colon encloses the rest of its block. Empty ones are left out.

    Lines that are indented already, as another outline's are, keep their places below the last
    that was not.
    """
    found, indent, last = [], "", ""
    for block in filter(None, blocks):
        if isinstance(block, str) and block.startswith(" "):
            found.append(last + block)
            indent = last
        elif isinstance(block, str):
            found.append(indent + block)
            last, indent = indent, indent + "  " * block.endswith(":")
        else:
            found += [indent + line for line in lines(*block)]
    return found


def names(variables: Sequence[Symbol]) -> str:
    listed = ", ".join(variable.name for variable in variables)
    return listed if len(variables) == 1 else f"({listed})"


def span(variables: Sequence[Symbol], step: Dim = 1, unit: str = "blocks") -> str:
    """The range of variables that one loop runs through together; empty if there are none."""
    if not variables:
        return ""
    whole = f"{names(variables)} < {dims.product(map(extent, variables))}"
    return whole if step == 1 else f"{whole} in {unit} of {step}"


def loop(variables: Sequence[Symbol], step: Dim = 1, unit: str = "blocks") -> str:
    return f"for {span(variables, step, unit)}:" if variables else ""


def inner(variables: Sequence[Symbol], step: Dim, unit: str) -> str:
    """A loop within the block that an outer one has reached."""
    steps = "" if step == 1 else f" in {unit} of {step}"
    return f"for {names(variables)}{steps}:" if variables else ""


def parallel(tasks: Dim, *spans: str) -> str:
    """The loops whose points are tasks. One task needs none."""
    return "" if tasks == 1 else f"parallel for {', '.join(filter(None, spans))} ({tasks} tasks):"


def hoisted(
    waiting: list[Reduce], spell: Callable[[Reduce], Sequence[str]], known: set[Symbol]
) -> list[Block]:
    """Takes from `waiting` the reductions whose indices are all `known`, and those within them.

    `spell` gives a reduction's loops, and then its step.
    """
    ready = [node for node in waiting if known.issuperset(node.free)]
    waiting[:] = [node for node in waiting if node not in ready]
    blocks: list[Block] = []
    for node in ready:
        *opened, step = spell(node)
        blocks.append([*opened, *hoisted(waiting, spell, known.union(node.variables)), step])
    return blocks


def operands(nodes: Iterable[Node]) -> str:
    """The parameters that these nodes read."""
    reads = (str(node.parameter) for node in nodes if isinstance(node, Read))
    return " and ".join(dict.fromkeys(reads)) or "a computed factor"
