"""Writes a model to a file, and reads back the best variant that this machine can run."""

import contextlib
import os
import struct
from collections.abc import Iterator
from dataclasses import replace

from eggfuse.runtime import abi, dims, writing
from eggfuse.runtime.errors import LoadError, UnsupportedError
from eggfuse.runtime.features import Needs
from eggfuse.runtime.program import Callback, Home
from eggfuse.runtime.saved import codec
from eggfuse.runtime.saved.container import Reader, Writer
from eggfuse.runtime.saved.rearranging import Derived, Rearranged
from eggfuse.runtime.saved.records import MAIN, Model, Routine

FilePath = writing.FilePath


def write(model: Model, path: FilePath) -> None:
    with writing.replacing(path) as file:
        writer = Writer(file)
        writer.finish(codec.encode(model, Model, writer.store))


def read(path: FilePath, verify_weights: bool = True) -> Model:
    """The model with that one variant. It keeps nothing of the file open or mapped."""
    with open(os.fspath(path), "rb", opener=_without_waiting) as file, sound(path):
        reader = Reader(file)
        manifest = {key: value for key, value in reader.manifest.items() if key != "blobs"}
        variants = manifest["variants"]
        unmet = [codec.decode(each["needs"], Needs, reader.fetch).unmet() for each in variants]
        if all(unmet):
            pairs = zip(variants, unmet, strict=True)
            reasons = "; ".join(f"not {each['target']}, as {reason}" for each, reason in pairs)
            raise LoadError(
                f"{os.fsdecode(path)} holds no code that this machine can run: {reasons}."
                " Save the model with targets=[...] that include this machine's."
            )
        manifest["variants"] = [chosen := variants[unmet.index("")]]
        derived = chosen.pop("derived", [])
        model: Model = codec.decode(manifest, Model, reader.fetch)
        reader.set_apart()  # another variant's weights are needed only until these are made
        derived = codec.decode(derived, tuple[Rearranged, ...], reader.fetch)
        model = replace(model, variants=(replace(model.variants[0], derived=derived),))
        entries = model.variants[0].entries
        routines = [routine for entry in entries.values() for routine in entry.routines]
        weights = (x for each in routines for x in each.weights if not isinstance(x, Derived))
        reader.finish(() if verify_weights else weights)
        if MAIN not in entries or not all(entry.routines for entry in entries.values()):
            raise ValueError("an entry point is missing")
        for routine in routines:
            _check(routine, model)
    return model


def _without_waiting(path: str, flags: int) -> int:
    """Opening a pipe would wait for its writer."""
    return os.open(path, flags | os.O_NONBLOCK)


@contextlib.contextmanager
def sound(path: FilePath) -> Iterator[None]:
    """Reports whatever goes wrong with contents that have passed their checksums."""
    try:
        yield
    except LoadError:
        raise
    except UnsupportedError as error:
        raise LoadError(f"{os.fsdecode(path)} cannot be loaded. {error}") from error
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        MemoryError,
        RecursionError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        reason = f"{type(error).__name__}: {error}"
        raise LoadError(f"{os.fsdecode(path)} is malformed ({reason})") from error


def _check(routine: Routine, model: Model) -> None:
    """That the parts fit together. What the code does with them has to be trusted."""
    program = routine.program
    inputs, outputs, weights = map(program.at_home, (Home.INPUT, Home.OUTPUT, Home.WEIGHT))
    given = [each.type for each in routine.tensors] + [model.state[n].type for n in routine.state]
    used = {place for each in program.buffers for place in each.above}
    for step in program.steps:
        used.update((step.result, *step.operands) if isinstance(step, Callback) else step.buffers)
    symbols = {size for _, shape in routine.shapes for dim in shape for size in dims.symbols(dim)}
    sizes = [dims.example(program.buffers[place].type.bytes) for place in weights]
    derived = model.variants[0].derived
    held = [derived[x.number] if isinstance(x, Derived) else x for x in routine.weights]
    claims = {
        "inputs": given == [program.buffers[place].type for place in inputs],
        "order of buffers": inputs + outputs == list(range(len(inputs + outputs))),
        "results": {each.buffer for each in routine.outputs} <= {*inputs, *outputs},
        "writes": {*routine.written, *dict(routine.pinned)} <= set(inputs),
        "weights": sizes == [each.nbytes for each in held],
        "steps": used <= set(range(len(program.buffers))),
        "arena": set(program.arena_order) == used & set(program.at_home(Home.ARENA)),
        "sizes": set(program.sizes) <= symbols,
        "threads": 1 <= program.threads <= abi.MAX_THREADS,
    }
    for what, holds in claims.items():
        if not holds:
            raise ValueError(f"a program disagrees with its {what}")
