"""The tensor language, its interpreter, its index formulas, and the e-graph that holds it."""

from eggfuse.egraph import ops as ops  # which gives terms their methods

__all__: list[str] = []
