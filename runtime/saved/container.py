"""The bytes of a saved file: a header, aligned blobs, and a manifest, each with a checksum."""

import hashlib
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from eggfuse.runtime import cores, memory
from eggfuse.runtime.errors import LoadError
from eggfuse.runtime.types import Array

VERSION = 1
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


class Reader:
    """Checks the header and the manifest at once, and blobs when asked. The file must be open."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._name = file, os.fsdecode(file.name)
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise LoadError(f"{self._name} is not a regular file, so it cannot be mapped")
        checksum, self._end, size = self._read_header(status.st_size)
        text = os.pread(file.fileno(), size, self._end)
        if zlib.crc32(text) != checksum:
            raise self.damaged("its manifest fails its checksum")
        self.manifest = json.loads(text)
        self._blobs = [_Blob(*each) for each in self.manifest["blobs"]]
        self._bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        self._fetched: set[_Blob] = set()

    def damaged(self, reason: str) -> LoadError:
        return LoadError(f"{self._name} is damaged: {reason}")

    def fetch(self, number: int) -> Array:
        """A view of the mapped file, which is not yet checked."""
        start, size, _ = blob = self._blobs[range(len(self._blobs)).index(number)]
        if start != memory.aligned(start) or not HEADER_BYTES <= start <= start + size <= self._end:
            raise self.damaged(f"blob {number} is out of place")
        self._fetched.add(blob)
        return self._bytes[start : start + size]

    def verify(self, skipped: Iterable[Array] = ()) -> None:
        """Checks every blob that has been fetched, but for those `skipped`."""
        base = memory.address(self._bytes)
        spans = {(memory.address(each) - base, each.nbytes) for each in skipped}
        blobs = sorted(each for each in self._fetched if each[:2] not in spans)
        with ThreadPoolExecutor(min(cores.usable(), _MOST_THREADS)) as pool:
            for blob, checksum in zip(blobs, pool.map(self._checksum, blobs), strict=True):
                if checksum != blob.checksum:
                    end = blob.start + blob.size
                    raise self.damaged(f"bytes {blob.start} to {end} fail their checksum")

    def _checksum(self, blob: _Blob) -> int:
        """Read, not mapped, so that weights which no call uses never become resident."""
        checksum, end = 0, blob.start + memory.aligned(blob.size)
        for at in range(blob.start, end, _PIECE_BYTES):
            piece = os.pread(self._file.fileno(), min(_PIECE_BYTES, end - at), at)
            checksum = zlib.crc32(piece, checksum)
        return checksum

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
