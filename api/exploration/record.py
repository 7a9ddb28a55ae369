"""Keeps each result as it arrives, so that an interrupted sweep can go on.

The file is JSON lines: a header, then a result a line. A result is keyed by all that decides it,
so one file can serve any sweeps, and a changed model or target is never given an old result.
"""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from eggfuse.runtime import store, writing
from eggfuse.runtime.errors import OptionError

_HEADER = {"format": "eggfuse exploration", "version": 1}
_LOG = logging.getLogger("eggfuse")


class Record:
    """Without a `path`, it is kept in the cache folder until the sweep named `sweep` has ended."""

    def __init__(self, path: str | os.PathLike[str] | None, sweep: str) -> None:
        self.results: dict[str, dict[str, Any]] = {}
        self._is_temporary = path is None
        self._path: Path | None = Path(path or store.folder() / "sweeps" / f"{sweep}.jsonl")
        if path is None and os.environ.get("EGGFUSE_DISABLE_CACHE", "") not in ("", "0"):
            self._path = None
            return
        try:
            self._open(self._path)
        except (OSError, OptionError) as error:
            if path is not None:
                raise OptionError(f"Cannot keep the sweep's record in {path}: {error}") from None
            self._give_up(error)

    def add(self, key: str, result: dict[str, Any]) -> None:
        self.results[key] = result
        try:
            self._append(json.dumps({"key": key, "result": result}))
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        if self._is_temporary and self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        writing.check(path)
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
        if not text:
            return writing.write(path, f"{json.dumps(_HEADER)}\n")
        header, *lines = map(_parsed, text.splitlines())
        if header.get("format") != _HEADER["format"]:
            raise OptionError("that file holds something else")
        if header != _HEADER:
            raise OptionError(f"it is of version {header.get('version')}, not {_HEADER['version']}")
        whole = (each for each in lines if isinstance(each.get("result"), dict))
        self.results = {str(each.get("key")): each["result"] for each in whole}
        if not text.endswith("\n"):  # the interruption cut a line short
            self._append("")

    def _append(self, line: str) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(f"{line}\n")

    def _give_up(self, error: Exception) -> None:
        _LOG.warning("This sweep cannot be resumed, since %s is unusable: %s", self._path, error)
        self._path = None


def _parsed(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
