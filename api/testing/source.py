"""Spells terms as PyTorch code, so that a counterexample can be run without eggfuse."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from eggfuse.egraph.operators import indexing, sources
from eggfuse.egraph.term import Role, Term, flat, in_order, spell_call, subterms
from eggfuse.frontends.torch import custom
from eggfuse.runtime.types import Array
from eggfuse.testing.domain import refused
from eggfuse.testing.values import as_code

PRELUDE = ("from math import inf, nan", "import torch", "import torch.nn.functional as F")

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@"}


def _slice(x: str, axis: int, start: int, length: int, step: int) -> str:
    if step == 1:
        return f"{x}.narrow({axis}, {start}, {length})"
    return f"{x}.index_select({axis}, {start} + {step} * torch.arange({length}))"


def _pad(x: str, padding: Any, value: Any = 0) -> str:
    amounts = list(flat(padding[::-1]))
    return f"F.pad({x}, {amounts}, value={value})" if any(amounts) else x


def _conv(x: str, w: str, stride: Any, dilation: Any, padding: Any, groups: int) -> str:
    return f"F.conv{len(stride)}d({_pad(x, padding)}, {w}, None, {stride}, 0, {dilation}, {groups})"


def _reduce(x: str, kind: str, axes: Any, keep: bool) -> str:
    if kind != "prod" and axes:
        return f"{x}.{'a' * (kind in ('max', 'min'))}{kind}({axes}, keepdim={keep})"
    return x + "".join(f".prod({axis}, keepdim={keep})" for axis in axes[::-1])


def _window(x: str, size: Any, stride: Any, dilation: Any) -> str:
    for taps, step, gap in zip(size, stride, dilation, strict=True):
        x += f".unfold({-len(size)}, {(taps - 1) * gap + 1}, {step})[..., ::{gap}]"
    return x


def _gather(x: str, *indices: str) -> str:
    clamped = (f"{index}.clamp(0, {x}.shape[{at}] - 1)" for at, index in enumerate(indices))
    return f"{x}[{', '.join(clamped)}]"


def _affine(x: str, shape: Any, start: Any, steps: Any) -> str:
    def along(axis: int) -> str:
        return f"torch.arange({shape[axis]}).view(-1{', 1' * (len(shape) - 1 - axis)})"

    places = (
        " + ".join([str(first), *(f"{n} * {along(at)}" for at, n in enumerate(moves) if n)])
        for first, *moves in zip(start, *steps, strict=True)
    )
    return f"{x}[{', '.join(places) or '()'}].expand({shape})"


def _mix(x: str, axes: Any, matrix: Any) -> str:
    for axis in axes:
        x = f"F.linear({x}.movedim({axis}, -1), torch.tensor({matrix}).to({x})).movedim(-1, {axis})"
    return x


_SPELLINGS: dict[str, Callable[..., str]] = {
    "full": lambda value, dtype, shape: f"torch.full({shape}, {value}, dtype=torch.{dtype})",
    "iota": lambda length: f"torch.arange({length})",
    "cast": lambda x, dtype: f"{x}.to(torch.{dtype})",
    "quotient": lambda a, b: f"{a}.div({b}, rounding_mode='trunc')",
    "gelu": lambda x: f"F.gelu({x})",
    "silu": lambda x: f"F.silu({x})",
    "reshape": lambda x, shape: f"{x}.reshape({shape})",
    "permute": lambda x, order: f"{x}.permute({order})",
    "broadcast": lambda x, shape: f"{x}.expand({shape})",
    "concat": lambda *pieces, axis: f"torch.cat([{', '.join(pieces)}], {axis})",
    "softmax": lambda x, axis: f"{x}.softmax({axis})",
    "log_softmax": lambda x, axis: f"{x}.log_softmax({axis})",
    "scan": lambda x, kind, axis: f"{x}.cum{kind}({axis}){'.values' * (kind in ('max', 'min'))}",
    "shift_left": lambda a, b: f"({a} << {b})",
    "shift_right": lambda a, b: f"({a} >> {b})",
    "argsort": lambda x, descending, count: (
        f"{x}.argsort(dim=-1, descending={descending}, stable=True)[..., :{count}]"
    ),
    "affine": _affine,
    "mix": _mix,
    "slice": _slice,
    "pad": _pad,
    "conv": _conv,
    "reduce": _reduce,
    "window": _window,
    "gather": _gather,
}


class Name(str):
    __repr__ = str.__str__


def _call(term: Term, operands: list[str]) -> str | None:
    name = term.op.name
    if name in _INFIX:
        return f"({operands[0]} {_INFIX[name]} {operands[1]})"
    if name in _SPELLINGS:
        is_widened = term.attrs.get("kind") in ("sum", "prod") and not term.dtype.is_float
        return _SPELLINGS[name](*operands, **term.attrs) + f".to(torch.{term.dtype})" * is_widened
    if term.op is sources.opaque:
        use = term.attrs["call"].use
        if isinstance(use, int):
            return f"{operands[0]}[{use}]"
        values = custom.arguments_of(term, list(map(Name, operands)))
        pairs = zip(use[0]._schema.arguments, values, strict=True)
        return f"torch.ops.{use[0]}({', '.join(f'{x.name}={value!r}' for x, value in pairs)})"
    if term.op.role is Role.ELEMENTWISE and hasattr(torch, name):
        return f"torch.{name}({', '.join(operands)})"
    return None


def _is_in_range(lookup: Term, arrays: Mapping[Term, Array]) -> bool:
    """An array may be only the pattern that fills its tensor, and then that is not known."""
    read = [x for x in subterms(lookup.operands[1:]) if x.op in (sources.input_, sources.weight)]
    is_known = all(x in arrays and arrays[x].shape == x.shape for x in read)
    return is_known and not any(refused([lookup], arrays))


def source(results: Mapping[str, Term], arrays: Mapping[Term, Array]) -> list[str]:
    """Lines that give each of `results` its value, after `PRELUDE`."""
    defined: dict[Term, Term] = {}

    def needs(term: Term) -> tuple[Term, ...]:
        if term.op.definition and _call(term, [""] * len(term.operands)) is None:
            return (defined.setdefault(term, term.defined()),)
        return term.operands

    order = in_order(results.values(), needs)
    readers = Counter(each for term in order for each in needs(term))
    lines: list[str] = []
    spelled: dict[Term, str] = {}
    for term in order:
        operands = [spelled[each] for each in needs(term)]
        if term in arrays:
            spelled[term] = name = term.attrs["name"].replace(".", "_")
            lines.append(f"{name} = {as_code(arrays[term])}" + "  # a weight" * term.is_constant)
            continue
        code = operands[0] if term in defined else _call(term, operands)
        if term.op is indexing.gather and _is_in_range(term, arrays):
            code = f"{operands[0]}[{', '.join(operands[1:])}]"
        spelled[term] = code or spell_call(term, operands)
        if term.operands and (readers[term] > 1 or len(spelled[term]) > 70):
            lines.append(f"t{len(lines)} = {spelled[term]}")
            spelled[term] = f"t{len(lines) - 1}"
    return lines + [f"{name} = {spelled[term]}" for name, term in results.items()]
