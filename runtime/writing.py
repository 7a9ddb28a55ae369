"""Writes every file that eggfuse writes: whole or not at all, and never over a user's work."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar, Self

from eggfuse.runtime.errors import OptionError

FilePath = str | os.PathLike[str]

_SEAL = "Written by eggfuse, with checksums"
_ACCESS_LIST = "system.posix_acl_access"


class Inputs:
    """Files that nothing is written over, by any name, until this is dropped or its block ends."""

    _lock = threading.Lock()
    _held: ClassVar[weakref.WeakSet["Inputs"]] = weakref.WeakSet()

    def __init__(self, paths: Iterable[FilePath]) -> None:
        self._paths = [Path(each).absolute() for each in paths]
        with self._lock:
            self._held.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._paths = []

    @classmethod
    def find(cls, status: os.stat_result) -> Path | None:
        with cls._lock:
            paths = [path for each in cls._held for path in each._paths]
        for path in paths:
            with contextlib.suppress(OSError):
                if os.path.samestat(status, path.stat()):
                    return path
        return None


def check(path: FilePath) -> None:
    """Raises unless whatever is at `path` may be replaced."""
    if (status := _status(path)) is None:
        return
    if not stat.S_ISREG(status.st_mode):
        raise OptionError(f"Cannot write {os.fspath(path)}, which is not a regular file")
    if source := Inputs.find(status):
        raise OptionError(f"Cannot write {os.fspath(path)}: it is the input {source}")
    if not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))


def check_unnamed(path: Path, is_ours: Callable[[Path], bool], advice: str) -> None:
    """As `check`, for a name that eggfuse chose: only a file of its own making may be replaced."""
    check(path)
    if os.path.lexists(path) and not (path.exists() and is_ours(path)):
        raise OptionError(
            f"Cannot write {path}: a file is there that eggfuse did not write, or that has been"
            f" edited since. Move or delete it, or {advice}."
        )


def sealed(text: str, comment: str, companions: Iterable[bytes] = ()) -> bytes:
    """The text, and a last line by which `vouches` knows it and the files written with it.

    `comment` spells a comment in the text's language, around a `{}`.
    """
    body = text.encode()
    seal = " ".join([_SEAL, *map(_checksum, (body, *companions))])
    return body + f"{comment.format(seal)}\n".encode()


def vouches(sealed: Path, path: Path) -> bool | None:
    """Whether `path` is as it was written with the text at `sealed`. None if that has no seal."""
    text = sealed.read_bytes().replace(b"\r\n", b"\n") if sealed.is_file() else b""
    if not (seal := re.search(rf"^.*{_SEAL} (.*)\n?".encode(), text, re.MULTILINE)):
        return None
    content = text.replace(seal[0], b"") if path == sealed else path.read_bytes()
    return _checksum(content).encode() in seal[1].split()


def write(path: FilePath, content: str | bytes) -> None:
    """Text is written as UTF-8. `path` may also be a pipe or a terminal."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    status = _status(path)
    is_stream = status and (stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode))
    with open(path, "wb") if is_stream else replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: FilePath, mode: int = 0o666, is_cache: bool = False) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place of `path`. Readers never see a part of it.

    It has the permissions of the file that it replaces, or else `mode`. A link is written through,
    except in the cache, where whoever shares the folder could have put it.
    """
    check(path)
    final = Path(path if is_cache else os.path.realpath(path))
    is_new = final.is_symlink() or not final.exists()
    _sweep(final)
    try:
        descriptor, partial = _create(final, mode if is_new else 0o600)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            if not is_new:
                with contextlib.suppress(FileNotFoundError):
                    _copy_permissions(final, descriptor)
            if not is_cache:  # or a loss of power could leave the new name on an empty file
                os.fsync(descriptor)
            if partial is None:
                with contextlib.suppress(FileExistsError):
                    return _link(descriptor, final)
                _link(descriptor, partial := _partial(final))
            partial.replace(final)
        finally:
            if partial:
                partial.unlink(missing_ok=True)
            os.close(descriptor)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A private folder for another program's files. After a kill, the next one made clears it."""
    _sweep(stem := Path(tempfile.gettempdir(), "eggfuse"))

    def make(path: Path) -> int:
        while True:
            path.mkdir(0o700)
            with contextlib.suppress(FileNotFoundError):  # another process has just swept it
                return os.open(path, os.O_RDONLY)

    descriptor, folder = _locked(stem, make)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def _status(path: FilePath) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _partial(final: Path) -> Path:
    return final.with_name(f".{final.name[:40]}.{os.urandom(6).hex()}.partial")


def _is_partial(path: FilePath, final: Path) -> bool:
    pattern = rf"\.{re.escape(final.name[:40])}\.[0-9a-f]{{12}}\.partial"
    return bool(re.fullmatch(pattern, os.path.basename(path)))


def _create(final: Path, mode: int) -> tuple[int, Path | None]:
    """Without a name where the file system allows, so that it vanishes with the process."""
    if os.path.isdir("/proc/self/fd"):  # by which `_link` names it
        with contextlib.suppress(OSError):
            descriptor = os.open(final.parent, os.O_TMPFILE | os.O_WRONLY, mode)
            _lock(descriptor)
            return descriptor, None
    return _locked(final, lambda path: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _link(descriptor: int, path: Path) -> None:
    # Only when given a folder does Python call `linkat`, which can follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _lock(descriptor: int) -> None:
    """Marks a partial file as in use. Where there are no locks, `_sweep` can take none either."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _locked(final: Path, make: Callable[[Path], int]) -> tuple[int, Path]:
    while True:
        _lock(descriptor := make(partial := _partial(final)))
        if partial.exists():
            return descriptor, partial
        os.close(descriptor)  # another process swept it before it was locked


def _sweep(final: Path) -> None:
    """Removes what killed writers of `final` left: partial files that nobody holds a lock on."""
    with contextlib.suppress(OSError):
        for name in os.listdir(final.parent):
            if name.endswith(".partial") and _is_partial(name, final):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(final.with_name(name))


def _remove_if_abandoned(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if (status := os.fstat(descriptor)).st_uid == os.geteuid():
            (shutil.rmtree if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
    finally:
        os.close(descriptor)


def _copy_permissions(old: Path, descriptor: int) -> None:
    """As far as this user and this file system may, and never so that more people can read it."""
    status = old.stat()
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, status.st_gid)
    with contextlib.suppress(OSError):
        os.removexattr(descriptor, _ACCESS_LIST)  # which the folder may have handed down
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    mode = status.st_mode & 0o777
    if os.fstat(descriptor).st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)
