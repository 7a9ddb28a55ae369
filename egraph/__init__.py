"""The tensor language, its interpreter, its index formulas, and the e-graph that holds it."""

__all__: list[str] = []
