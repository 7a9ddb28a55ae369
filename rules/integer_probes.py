"""Calls a rule on integers, where `//`, `**` and the shifts are spelled in other operators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from eggfuse.egraph.operators import elementwise, sources
from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.equation import Sides, several
from eggfuse.rules.probes import Probe
from eggfuse.rules.variables import Sort, Variables
from eggfuse.runtime.types import DType

_OWN = (
    elementwise.quotient,
    elementwise.integer_pow,
    elementwise.shift_left,
    elementwise.shift_right,
)
# A dtype, a number, and whether tensors are masked. A shift is spelled in one way for a count that
# is known to be within the width, in another for one past it, and in a third for any other.
_TRIALS = (
    (DType.int64, 5, False),
    (DType.int8, 5, False),
    (DType.int8, 9, False),
    (DType.int64, 5, True),
)


def integer_probes(
    sides: Callable[..., Sides], variables: Variables, found: Sequence[Probe]
) -> Iterator[Probe]:
    """Those that floats would not show. A tensor that would only be cast to a float is one."""
    if any(each.sort is Sort.HEAD for each in variables.values()):
        return
    like = found[0].bindings if found else {}
    shapes = {
        name: like[name].shape if isinstance(like.get(name), Term) else (4, 4)
        for name, each in variables.items()
        if each.sort is Sort.TENSOR
    }

    def tensor(name: str, dtype: DType, is_masked: bool = False) -> dict[str, Term]:
        x = sources.input_(name=name, dtype=dtype, shape=shapes[name])
        return {name: x & 7 if is_masked else x}

    for dtype, number, is_masked in _TRIALS:
        bindings = {
            k: number if x.sort is Sort.INT else like.get(k, 1) for k, x in variables.items()
        }
        for name in shapes:
            bindings |= tensor(name, dtype, is_masked)
        best = _probe(sides, bindings)
        if best is None or (found and not _merit(best)[0]):
            continue
        for name in shapes:
            mixed = _probe(sides, best.bindings | tensor(name, DType.float32))
            best = max(best, mixed or best, key=_merit)
        yield best


def _probe(sides: Callable[..., Sides], bindings: Mapping[str, Any]) -> Probe | None:
    try:
        left, right = sides(**bindings)
    except Exception:  # the ordinary probes report mistakes
        return None
    is_built = all(isinstance(each, Term) for each in several(left))
    return Probe(dict(bindings), several(left), right) if is_built else None


def _merit(probe: Probe) -> tuple[int, int]:
    """More of the integers' own operators, and then fewer casts."""
    operators = [each.op for each in subterms(probe.left)]
    return sum(each in _OWN for each in operators), -operators.count(elementwise.cast)
