"""Where eggfuse keeps what it learns between runs. A folder that cannot be written is no error."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eggfuse.runtime.errors import OptionError

_LOG = logging.getLogger("eggfuse")


def folder() -> Path:
    if chosen := os.environ.get("EGGFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "eggfuse")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], is_cache: bool = False) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. Readers never see a part of it."""
    final = Path(path if is_cache else os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise OptionError(f"Cannot write {os.fspath(path)}, which is not a regular file")
    partial = final.with_name(f".{final.name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        partial.touch(0o600 if is_cache else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield partial
        if not is_cache:  # or a loss of power could leave the new name on an empty file
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, is_cache=True) as partial:
            partial.write_bytes(data)
    except (OSError, OptionError) as error:
        _LOG.warning("Cannot keep %s: %s", path, error)


def write_record(name: str, version: int, content: dict[str, Any]) -> None:
    write(folder() / name, json.dumps({"version": version, **content}, indent=1).encode())


def read_record(name: str, version: int) -> dict[str, Any]:
    """Empty if the record is missing, damaged or of another version."""
    try:
        record = json.loads((folder() / name).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("version") == version else {}
