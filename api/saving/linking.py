"""Writes an exported model's files. A shared library is linked by the system's C compiler."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from eggfuse.lower.export import exported, objects
from eggfuse.runtime import elf, features, store
from eggfuse.runtime.errors import OptionError, UnsupportedError
from eggfuse.runtime.saved.records import Model

# Workers run the library's code for as long as the process lives, so it is never unloaded.
_FLAGS = ("-shared", "-pthread", "-Wl,-z,nodelete", "-Wl,-z,defs")


def export(model: Callable[[], Model], path: Path, name: str | None) -> Path:
    """Returns the header's path. The model is made only once the names have been checked."""
    if path.suffix not in (".o", ".so"):
        raise OptionError(f"The path to export to must end in .o or .so, and {path} does not")
    stem = path.stem.removeprefix("lib") if path.suffix == ".so" else path.stem
    name = re.sub(r"\W", "_", stem, flags=re.ASCII) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise OptionError(f"{name!r} cannot begin C names. Pass a name= that begins with a letter.")
    code, text = exported(model(), name)
    header = path.with_name(f"{stem or name}.h")
    with store.replacing(header) as partial_header, store.replacing(path) as partial:
        partial_header.write_text(text)
        if path.suffix == ".o":
            _write(code, partial)
        else:
            _link(code, partial, path.name)
    return header


def _write(code: elf.Object, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(objects.encoded(code))


def _link(code: elf.Object, path: Path, soname: str) -> None:
    architecture = elf.ARCHITECTURES[code.machine]
    usual = (
        "cc" if architecture == features.host().architecture else f"{architecture}-linux-gnu-gcc"
    )
    command = shlex.split(os.environ.get("CC", "")) or [usual]
    if not shutil.which(command[0]):
        raise UnsupportedError(
            f"Linking a shared library for {architecture} needs {command[0]}, which is not"
            " installed. Install it, name another in CC, or export an object file (.o)."
        )
    with tempfile.TemporaryDirectory() as folder:
        _write(code, source := Path(folder, "model.o"))
        flags = [*_FLAGS, "-Xlinker", f"-soname={soname}", str(source), "-o", str(path)]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
    if done.returncode:
        raise UnsupportedError(f"{command[0]} could not link {soname}: {done.stderr.strip()}")
