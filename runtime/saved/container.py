"""The bytes of a saved file: a header, aligned blobs, and a manifest, each with a checksum."""

import hashlib
import json
import os
import stat
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from eggfuse.runtime import cores, memory
from eggfuse.runtime.errors import LoadError
from eggfuse.runtime.types import Array

VERSION = 3
MAGIC = b"\x89EGF\r\n\x1a\n"  # as PNG's, it shows a transfer that changed line ends
# The magic, the version, the manifest's checksum, start and size, and then their own checksum.
_HEADER = struct.Struct("<8sIIQQ28x")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
_PIECE_BYTES = 256 << 10  # read at a time, so that it is summed while in cache
_MOST_THREADS = 8


class _Blob(NamedTuple):
    start: int
    size: int
    checksum: int  # of its bytes and the zeros that align the next


class Writer:
    """Equal blobs are written once, so variants and entry points share what weights they can."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._blobs: list[_Blob] = []
        self._numbers: dict[bytes, int] = {}
        file.write(bytes(HEADER_BYTES))

    def store(self, array: Array) -> int:
        data = memory.bytes_of(array).data
        key = hashlib.sha256(data).digest()
        if key not in self._numbers:
            padding = bytes(memory.aligned(len(data)) - len(data))
            self._numbers[key] = len(self._blobs)
            checksum = zlib.crc32(padding, zlib.crc32(data))
            self._blobs.append(_Blob(self._file.tell(), len(data), checksum))
            self._file.writelines([data, padding])
        return self._numbers[key]

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({**manifest, "blobs": self._blobs}, separators=(",", ":")).encode()
        start = self._file.tell()
        self._file.write(text)
        self._file.seek(0)
        self._file.write(header(text, start))


def header(manifest: bytes, start: int, version: int = VERSION) -> bytes:
    fields = _HEADER.pack(MAGIC, version, zlib.crc32(manifest), start, len(manifest))
    return fields + _CHECKSUM.pack(zlib.crc32(fields))


def is_saved(path: Path) -> bool:
    """Whether it begins as a saved model of any version does."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class Reader:
    """Checks the header and the manifest at once, and copies the blobs that are asked for.

    A mapping, even a private one, would show later writes to the file, and fault once it is cut.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._name = file, os.fsdecode(file.name)
        self._status = os.fstat(file.fileno())
        if not stat.S_ISREG(self._status.st_mode):
            raise LoadError(f"{self._name} is not a regular file")
        checksum, self._end, size = self._read_header(self._status.st_size)
        text = os.pread(file.fileno(), size, self._end)
        if zlib.crc32(text) != checksum:
            raise self.damaged("its manifest fails its checksum")
        self.manifest = json.loads(text)
        self._blobs = [_Blob(*each) for each in self.manifest["blobs"]]
        # Pages that no blob is read into cost nothing.
        self._bytes = memory.allocate(memory.aligned(self._end))
        self._homes: dict[_Blob, Array] = {}  # with the padding
        self._unread: set[_Blob] = set()

    def damaged(self, reason: str) -> LoadError:
        return LoadError(f"{self._name} is damaged: {reason}")

    def fetch(self, number: int, kind: type) -> Array | bytes:
        """A blob as `bytes`, or as a read-only array that `finish` will fill."""
        start, size, _ = blob = self._blobs[range(len(self._blobs)).index(number)]
        if start != memory.aligned(start) or not HEADER_BYTES <= start <= start + size <= self._end:
            raise self.damaged(f"blob {number} is out of place")
        view = self._homes.setdefault(blob, self._bytes[start : start + memory.aligned(size)])[
            :size
        ]
        if kind is bytes:
            self._read(blob, True)
            return view.tobytes()
        self._unread.add(blob)
        view.flags.writeable = False
        return view

    def set_apart(self) -> None:
        """Blobs that are first fetched from now on can be freed without the earlier ones."""
        self._bytes = memory.allocate(memory.aligned(self._end))

    def finish(self, unchecked: Iterable[Array] = ()) -> None:
        """Fills the arrays that were fetched, and checks all but those `unchecked`."""
        spans = {(memory.address(each), each.nbytes) for each in unchecked}
        blobs = sorted(self._unread)
        checks = [(memory.address(self._homes[each]), each.size) not in spans for each in blobs]
        with ThreadPoolExecutor(min(cores.usable(), _MOST_THREADS)) as pool:
            list(pool.map(self._read, blobs, checks))
        if os.fstat(self._file.fileno()).st_mtime_ns != self._status.st_mtime_ns:
            raise self._changed()

    def _read(self, blob: _Blob, is_checked: bool) -> None:
        checksum, at, home = 0, 0, self._homes[blob]
        while at < home.size:
            piece = home[at : at + _PIECE_BYTES].data
            if not (count := os.preadv(self._file.fileno(), [piece], blob.start + at)):
                raise self._changed()
            if is_checked:
                checksum = zlib.crc32(piece[:count], checksum)
            at += count
        if is_checked and checksum != blob.checksum:
            end = blob.start + blob.size
            raise self.damaged(f"bytes {blob.start} to {end} fail their checksum")

    def _changed(self) -> LoadError:
        return LoadError(f"{self._name} was written to while it was being loaded")

    def _read_header(self, length: int) -> tuple[int, int, int]:
        raw = self._file.read(HEADER_BYTES)
        if not MAGIC.startswith(raw[: len(MAGIC)]):
            raise LoadError(f"{self._name} is not a saved eggfuse model")
        if length < HEADER_BYTES:
            raise LoadError(f"{self._name} is truncated: it has only {length} bytes")
        fields = raw[: _HEADER.size]
        _, version, checksum, start, size = _HEADER.unpack(fields)
        if version > VERSION:  # whose header may be laid out otherwise
            raise LoadError(
                f"{self._name} has format version {version}, and this release reads up to"
                f" {VERSION}. Upgrade eggfuse; if that is the newest, the file is damaged."
            )
        if raw[_HEADER.size :] != _CHECKSUM.pack(zlib.crc32(fields)):
            raise self.damaged("its header fails its checksum")
        if length < start + size:
            raise LoadError(f"{self._name} is truncated: it has {length} of {start + size} bytes")
        if length > start + size:
            raise self.damaged(f"{length - start - size} bytes follow its end")
        return checksum, start, size
