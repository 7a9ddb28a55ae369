"""The tensor language, its interpreter, the importers, and the e-graph that holds it."""

__all__: list[str] = []
