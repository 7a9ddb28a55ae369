"""`eggfuse targets` and `eggfuse rules`."""

import argparse
import inspect
from collections.abc import Mapping, Sequence

import eggfuse
from eggfuse.cli.compiling import Reply
from eggfuse.rules import BUILTIN
from eggfuse.targets.cpu import Cpu


def targets_command(options: argparse.Namespace) -> Reply:
    rows = []
    for name in eggfuse.targets.names():
        try:
            summary = _about(name)
        except Exception as error:  # another package's entry point
            summary = f"Cannot be loaded: {error!r}"
        rows.append({"name": name, "summary": summary})
    return _table(rows), rows


def _about(name: str) -> str:
    maker = eggfuse.targets._maker(name)
    if inspect.isfunction(maker) or not isinstance(cpu := eggfuse.targets.get(name), Cpu):
        return _summary(maker.__doc__ or inspect.getmodule(maker).__doc__)
    which, needs = "This CPU" if name == "cpu" else "A CPU", cpu.machine.needs
    return f"{which}: {needs.architecture}, with {8 * cpu.machine.vector_bytes}-bit vectors."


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
