"""`eggfuse.rule` and `eggfuse.Family`, for rules that may name PyTorch's operators and models."""

from typing import Any

import eggfuse.frontends.torch.custom  # noqa: F401 (it lets those operators take terms)
from eggfuse.egraph.term import Term
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture
from eggfuse.rules.examples import enrol_importer
from eggfuse.rules.rewrite import Family, rule

__all__ = ["Family", "rule"]


def _results_of(model: Any, args: Any, kwargs: Any = None) -> tuple[Term, ...]:
    given = tuple(args) if isinstance(args, tuple | list) else (args,)
    return import_program(capture(model, given, kwargs or {}, None)).graph.outputs


enrol_importer(_results_of)
