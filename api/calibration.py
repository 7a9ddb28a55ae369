"""Checks the `precision` and `calibration` options."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from eggfuse.lower.target import Target
from eggfuse.runtime.errors import OptionError


def check_calibration(target: Target, precision: Any, calibration: Any) -> tuple[Any, ...] | None:
    """The batches. Whether the model needs any is known only once it has been imported."""
    if precision is not None and (precision != "int8" or target.int8 is None):
        known = ' and "int8"' if target.int8 else ""
        raise OptionError(
            f"Unknown precision {precision!r} for target {target.name!r}. Known: None, which keeps"
            f" the model's own types{known}."
        )
    if calibration is None:
        return None
    if precision is None:
        raise OptionError('calibration is only for precision="int8", on a target that has it')
    if isinstance(calibration, torch.Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise OptionError(
            f"calibration must be a list of argument tuples, not a {type(calibration).__name__}"
        )
    if not (batches := tuple(calibration)):
        raise OptionError("calibration is empty: it needs at least one tuple of typical arguments")
    return batches
