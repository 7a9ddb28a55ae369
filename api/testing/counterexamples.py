"""Says how a rule failed, with plain PyTorch that shows it."""

import inspect
from collections.abc import Sequence

import numpy as np

from eggfuse.egraph.term import Term, subterms
from eggfuse.rules.conditions import GROWTH
from eggfuse.rules.equation import Rewrite
from eggfuse.rules.rule import Numerics
from eggfuse.runtime.types import Array
from eggfuse.testing import source
from eggfuse.testing.bounds import apart
from eggfuse.testing.judging import Judge, Mismatch
from eggfuse.testing.plans import difference


def described(failures: Sequence[tuple[Judge, Sequence[Array]]]) -> str:
    """The first that fails in PyTorch too, whose sums round otherwise; or else the first."""
    messages = []
    for judge, arrays in failures:
        mismatch = judge.mismatch(arrays)
        assert mismatch
        code = _code(judge, arrays, mismatch)
        messages.append(f"{_complaint(judge, mismatch)} To reproduce:\n\n{code}")
        if len(failures) > 1 and _fails(code):
            return messages[-1]
    return messages[0]


def _fails(code: str) -> bool:
    try:
        exec(code, {})
    except Exception as error:  # PyTorch lacks some operators on some dtypes
        return isinstance(error, AssertionError)
    return False


def _has_signed_zeros(judge: Judge, mismatch: Mismatch) -> bool:
    return judge.rule.numerics is not Numerics.fast and not mismatch.is_inaccurate


def _worst(judge: Judge, mismatch: Mismatch) -> tuple[int, ...]:
    wrong = apart(mismatch.want, mismatch.got, _has_signed_zeros(judge, mismatch))
    place = np.argmax(wrong + mismatch.severity)
    return tuple(map(int, np.unravel_index(place, wrong.shape)))


def _complaint(judge: Judge, mismatch: Mismatch) -> str:
    rule, where, advice = judge.rule, "", ""
    if isinstance(rule, Rewrite):
        code = inspect.unwrap(rule.sides).__code__
        where = f" ({code.co_filename}:{code.co_firstlineno})"
    at = _worst(judge, mismatch)
    if mismatch.is_inaccurate and mismatch.left.dtype.is_float:
        advice = f" That is over {GROWTH} times the rounding error that the left side may have"
        advice = advice if np.isfinite(mismatch.got.low[at]) else " The left side is finite"
        is_met = judge.has_conditions
        advice += ", though the condition holds." if is_met else ": state a condition= on values."
    found = difference(mismatch.want, mismatch.got, _has_signed_zeros(judge, mismatch), at)
    return (
        f"Rule {rule.name}{where} is wrong under numerics={rule.numerics.name!r}: {found}.{advice}"
    )


def _code(judge: Judge, arrays: Sequence[Array], mismatch: Mismatch) -> str:
    left, right, want, got, _ = mismatch
    at = _worst(judge, mismatch)
    if not apart(want, got, signed_zeros=False)[at]:
        claim = f"assert left[{at}].signbit() == right[{at}].signbit()"
    elif judge.rule.numerics is Numerics.exact or not left.dtype.is_float:
        claim = "torch.testing.assert_close(right, left, rtol=0, atol=0, equal_nan=True)"
    else:
        with np.errstate(invalid="ignore"):
            allowed = np.nan_to_num((want.high - want.low + got.high - got.low)[at] / 2)
        limits = f"rtol=0, atol={allowed:.2g}, equal_nan=True"
        claim = f"torch.testing.assert_close(right[{at}], left[{at}], {limits})"
    return f"{as_source(judge, arrays, left, right)}\n{claim}"


def as_source(judge: Judge, arrays: Sequence[Array], left: Term, right: Term) -> str:
    used = set(subterms([left, right]))
    given = {x: array for x, array in zip(judge.leaves, arrays, strict=True) if x in used}
    return "\n".join([*source.PRELUDE, *source.source({"left": left, "right": right}, given)])
