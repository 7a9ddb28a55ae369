"""The record of a host's fitted rates."""

import dataclasses
import math

from eggfuse.lower.machine import Machine, Rates
from eggfuse.runtime import store

_VERSION = 1


def _name(machine: Machine) -> str:
    return f"rates-{machine.identity}.json"


def save(machine: Machine, rates: Rates) -> None:
    store.write_record(
        _name(machine), _VERSION, {"cpu": machine.cpu, "rates": dataclasses.asdict(rates)}
    )


def load(machine: Machine) -> Rates:
    """What `save` kept for this machine. Anything missing or unsound has its default."""
    kept = store.read_record(_name(machine), _VERSION).get("rates")
    kept = kept if isinstance(kept, dict) else {}
    sound = {
        field.name: value
        for field in dataclasses.fields(Rates)
        if isinstance(value := kept.get(field.name), int | float) and 0 < value < math.inf
    }
    return dataclasses.replace(machine.rates, **sound)
