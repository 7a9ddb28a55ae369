"""Chooses the cheapest program in a saturated e-graph, by a target's cost model."""

from eggfuse.extract.solver.gym import solve_json

__all__ = ["solve_json"]
