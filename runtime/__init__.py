"""Runs compiled programs. Needs neither torch nor egglog."""

__all__: list[str] = []
