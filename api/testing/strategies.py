"""The Hypothesis strategy of programs."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from eggfuse.egraph.draws import Draw
from eggfuse.egraph.ops.promotion import dtype_named
from eggfuse.runtime.errors import OptionError, unknown
from eggfuse.testing.programs import DTYPES, Program, write
from eggfuse.testing.steps import STEPS


def graphs(
    *,
    min_steps: int = 1,
    max_steps: int = 8,
    max_extent: int = 17,
    dtypes: Sequence[Any] | None = None,
    kinds: Sequence[str] = tuple(STEPS),
) -> st.SearchStrategy[Program]:
    """Well-typed programs. They shrink to fewer and plainer steps, on smaller tensors.

    Args:
        min_steps: The fewest lines that a program has.
        max_steps: The most.
        max_extent: The largest size of an input's axis.
        dtypes: torch dtypes for inputs and casts; by default mostly float32.
        kinds: Any of "pointwise", "view", "move", "reduction", "contraction" and "convolution".
    """
    for kind in kinds:
        if kind not in STEPS:
            raise unknown("kind of step", kind, STEPS)
    if not (kinds and 0 <= min_steps <= max_steps and max_extent >= 1):
        raise OptionError("graphs needs a kind, 0 <= min_steps <= max_steps and max_extent >= 1")
    allowed = DTYPES if dtypes is None else tuple(map(dtype_named, dtypes))

    # Each step has choices of its own, so that deleting one leaves the others as they were.
    def choices(count: int) -> st.SearchStrategy[bytes]:
        return st.binary(min_size=count, max_size=count)

    def program(start: bytes, steps: list[tuple[str, bytes]], seed: int) -> Program:
        draws = [(kind, Draw(replay=each)) for kind, each in steps]
        return write(Draw(replay=start), draws, allowed, max_extent, seed)

    step = st.tuples(st.sampled_from(kinds), choices(32))
    steps = st.lists(step, min_size=min_steps, max_size=max_steps)
    drawn = st.builds(program, choices(12), steps, st.integers(0, 2**16))
    return drawn.filter(lambda each: len(each.lines) >= min_steps)
