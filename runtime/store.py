"""Where eggfuse keeps what it learns between runs. A folder that cannot be written is no error."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from eggfuse.runtime import writing
from eggfuse.runtime.errors import OptionError

_LOG = logging.getLogger("eggfuse")


def folder() -> Path:
    if chosen := os.environ.get("EGGFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "eggfuse")


def write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with writing.replacing(path, 0o600, is_cache=True) as file:
            file.write(data)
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
