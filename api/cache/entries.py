"""The cache's files: checked when read, replaced whole, and dropped by age of last use.

No process takes a lock. Any may remove any file at any time, which to the others is a miss.
"""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

from eggfuse.runtime import store

MOST_BYTES = 256 << 20
_LEAST_CHARGE = 128 << 10  # for each entry, which also bounds how many there are to look through
_HEADER = b"eggfuse cache 1\n"


def folder() -> Path:
    return store.folder() / "programs"


def _prefix(key: str, packed: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + packed).digest()


def read(key: str) -> bytes | None:
    """None if the entry is missing, damaged, or another user's: it holds code that we would run."""
    path = folder() / key
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                return None
            prefix, packed = file.read(len(_prefix(key, b""))), file.read()
    except OSError:
        return None
    if prefix != _prefix(key, packed):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return zlib.decompress(packed)


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder(), os.W_OK):
            packed = zlib.compress(data, 1)
            store.write(folder() / key, _prefix(key, packed) + packed)
            _trim()


def _trim() -> None:
    files = []
    for path in folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if total + (charge := max(size, _LEAST_CHARGE)) <= MOST_BYTES:
            total += charge
        elif _is_entry(path):
            total = MOST_BYTES
            path.unlink(missing_ok=True)


def _is_entry(path: Path) -> bool:
    """The folder is the user's choice, and may hold files of theirs."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_HEADER)) == _HEADER
    return False
