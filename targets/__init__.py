"""The machines that eggfuse compiles for."""

from collections.abc import Callable
from typing import Any

from eggfuse.lower.target import Target
from eggfuse.runtime.errors import OptionError, unknown
from eggfuse.targets.cpu import Cpu

__all__ = ["get", "names"]

_TARGETS: dict[str, Callable[..., Target]] = {Cpu.name: Cpu}


def names() -> list[str]:
    return sorted(_TARGETS)


def get(name: str, **parameters: Any) -> Target:
    """The target of that name. Keywords set its parameters."""
    if not isinstance(name, str) or name not in _TARGETS:
        raise unknown("target", name, _TARGETS)
    try:
        return _TARGETS[name](**parameters)
    except TypeError as error:
        raise OptionError(f"Target {name!r}: {error}") from error
