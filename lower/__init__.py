"""Turns a Plan into a Program: the Target interface, the loop IR and the emitters."""

__all__: list[str] = []
