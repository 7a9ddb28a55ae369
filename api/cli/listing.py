"""`eggfuse targets` and `eggfuse rules`."""

import argparse
import inspect
from collections.abc import Mapping, Sequence

import eggfuse
from eggfuse.cli.compiling import Reply
from eggfuse.rules import BUILTIN


def targets_command(options: argparse.Namespace) -> Reply:
    rows = []
    for name in eggfuse.targets.names():
        try:
            maker = eggfuse.targets._maker(name)
        except Exception as error:  # another package's entry point
            rows.append({"name": name, "summary": f"Cannot be loaded: {error!r}"})
        else:
            rows.append({"name": name, "summary": _summary(inspect.getmodule(maker).__doc__)})
    return _table(rows), rows


def rules_command(options: argparse.Namespace) -> Reply:
    name, parameters = options.target
    rows = [
        {
            "name": rule.name,
            "family": rule.family,
            "numerics": rule.numerics.name,
            "summary": _summary(rule.doc),
        }
        for rule in (*BUILTIN, *eggfuse.targets.get(name, **parameters).rules)
    ]
    return _table(rows), rows


def _summary(doc: str | None) -> str:
    return " ".join((doc or "").strip().partition("\n\n")[0].split())


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    widths = {key: max(len(row[key]) for row in rows) for key in rows[0]}
    lines = ("  ".join(row[key].ljust(width) for key, width in widths.items()) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
