"""Reads inputs from NumPy's files, and writes results to them."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from eggfuse.runtime import store
from eggfuse.runtime.errors import InputError, OptionError
from eggfuse.runtime.types import Array


class Batch(NamedTuple):
    """The inputs of one call."""

    positional: list[Array]
    named: dict[str, Array]

    @property
    def is_empty(self) -> bool:
        return not (self.positional or self.named)

    def in_order(self, names: Sequence[str]) -> list[Array]:
        given = dict(zip(names, self.positional, strict=False)) | self.named
        if given.keys() != set(names) or len(self.positional) + len(self.named) != len(names):
            got = [f"{len(self.positional)} in order"] * bool(self.positional) + list(self.named)
            raise InputError(f"The model takes ({', '.join(names)}), but got ({', '.join(got)})")
        return [given[name] for name in names]


def read(specifications: Iterable[str | Path]) -> Batch:
    batch = Batch([], {})
    for text in map(str, specifications):
        name, _, path = ("", "", text) if Path(text).exists() else text.rpartition("=")
        for key, array in _arrays(Path(path)).items():
            key = name or key
            if key in batch.named:
                raise InputError(f"The input {key!r} is given twice")
            if re.fullmatch(r"arr_\d+", key):  # as `numpy.savez` names those that have no name
                batch.positional.append(array)
            else:
                batch.named[key] = array
    return batch


def _arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is not an .npy or .npz file of numbers") from None


def check_destination(path: Path, *suffixes: str) -> None:
    """Before the work, which may be long."""
    if suffixes and path.suffix not in suffixes:
        raise OptionError(f"Cannot write {path}: the name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise OptionError(f"Cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise OptionError(f"Cannot write {path}: there is no folder {path.parent}")


def storable(x: Array) -> Array:
    """NumPy's files have no name for bfloat16 and the narrower types. float32 holds them all."""
    return x if x.dtype.isbuiltin == 1 else x.astype(np.float32)


def write(path: Path, results: Mapping[str, Array]) -> None:
    if path.suffix == ".npy" and len(results) != 1:
        raise OptionError(f"The model has {len(results)} results, which need an .npz file")
    with store.replacing(path) as partial:
        if path.suffix == ".npy":
            with partial.open("wb") as file:
                np.save(file, storable(*results.values()))
            return
        # `numpy.savez` would take a result named "file" for its own argument.
        with zipfile.ZipFile(partial, "w") as archive:
            for name, x in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, storable(x), allow_pickle=False)
