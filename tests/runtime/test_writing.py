"""Every file is written whole, with the permissions that it had, and never over a user's work."""

import fcntl
import os
import signal
import stat
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import eggfuse
from eggfuse.cache import entries
from eggfuse.runtime import store, writing


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)


@pytest.fixture(params=["unnamed", "named"])
def _either_kind_of_partial_file(request, monkeypatch):
    if request.param == "named":  # as a kernel that lacks the flag reads it
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)


@pytest.fixture(scope="module")
def fast():
    return eggfuse.optimize(torch.nn.Linear(4, 4), (torch.ones(2, 4),))


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


WRITERS = {
    "m.egf": lambda fast, path: fast.save(path),
    "m.o": lambda fast, path: fast.export(path),
    "m.html": lambda fast, path: fast.report.to_html(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer_goes_through_a_link_and_keeps_the_mode(fast, name):
    real = Path("real")
    real.write_bytes(b"old")
    real.chmod(0o640)
    Path(name).symlink_to(real)
    with real.open("rb") as reader:
        WRITERS[name](fast, name)
        assert reader.read() == b"old"
    assert Path(name).is_symlink() and real.stat().st_size > 100
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.usefixtures("_either_kind_of_partial_file")
def test_a_failed_write_keeps_the_old_file_and_a_private_one_is_never_exposed():
    Path("kept").write_text("old")
    Path("kept").chmod(0o600)
    with pytest.raises(ZeroDivisionError), writing.replacing("kept") as file:
        file.write(b"new")
        assert not os.fstat(file.fileno()).st_mode & 0o077
        raise ZeroDivisionError
    assert contents() == {"kept": b"old"}
    with pytest.raises(FileNotFoundError, match="'absent/new'"):
        writing.write("absent/new", "text")


@pytest.mark.usefixtures("_either_kind_of_partial_file")
def test_writers_of_one_name_leave_each_others_partial_files_alone():
    name = "a [b]*?\n" + "é" * 120
    with writing.replacing(name) as first:
        first.write(b"first")
        writing.write(name, "second")
        assert Path(name).read_text() == "second"
    assert contents() == {name: b"first"}


def test_the_owner_and_the_access_list_are_kept():
    (path := Path("shared")).touch()
    nobody = 0xFFFFFFFF
    rows = [(1, 6, nobody), (2, 4, 1234), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *row) for row in rows)
    try:
        os.chown(path, 12, 34)
        os.setxattr(path, "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("needs root, and a file system with access lists")
    writing.write(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (12, 34)
    assert os.getxattr(path, "system.posix_acl_access") == listed


@pytest.mark.parametrize("is_named", [False, True])
def test_what_a_killed_writer_leaves_is_gone_after_the_next_write(is_named, monkeypatch):
    script = f"""
import os, signal
from eggfuse.runtime import writing
if {is_named}:
    os.O_TMPFILE = os.O_DIRECTORY
with writing.scratch() as folder, writing.replacing("out") as file:
    (folder / "object").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    Path("out").write_text("old")
    Path(".out.mine.partial").write_text("mine")
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": os.getcwd()})
    assert done.returncode == -signal.SIGKILL and Path("out").read_text() == "old"
    assert len(os.listdir()) >= 3 + is_named
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    with writing.scratch():
        writing.write("out", "new")
    assert sorted(os.listdir()) == [".out.mine.partial", "out"]


def test_a_scratch_folder_that_is_swept_as_it_is_made(monkeypatch):
    def make_and_lose(path, mode):
        os.mkdir(path, mode)
        monkeypatch.setattr(Path, "mkdir", original)
        with writing.scratch():  # as another process may
            assert not path.exists()

    original = Path.mkdir
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    monkeypatch.setattr(Path, "mkdir", make_and_lose)
    with writing.scratch() as folder:
        assert folder.is_dir()


@pytest.mark.usefixtures("_either_kind_of_partial_file")
def test_a_file_system_without_locks_can_be_written(monkeypatch):
    def refuse(*_):
        raise OSError("No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with writing.replacing("out") as file:
        file.write(b"first")
        writing.write("out", "second")
    assert contents() == {"out": b"first"}


def test_text_may_go_to_a_pipe_which_stays_one(fast):
    os.mkfifo("pipe")
    writer = threading.Thread(target=writing.write, args=("pipe", "µs"), daemon=True)
    writer.start()
    assert Path("pipe").read_bytes() == "µs".encode()
    with pytest.raises(eggfuse.OptionError, match="not a regular file"):
        fast.save("pipe")
    assert Path("pipe").is_fifo()


def test_a_header_is_replaced_only_if_it_is_as_export_wrote_it(fast):
    header = fast.export("net.o", name="first")
    ours = header.read_text()
    unsealed = "".join(ours.splitlines(keepends=True)[:-1])
    for text in (ours, ours.replace("\n", "\r\n"), unsealed):
        header.write_text(text)
        assert "second_run" in fast.export("net.o", name="second").read_text()
    edits = (ours + "int mine;\n", ours.replace("int ", "long "), unsealed + "int mine;\n")
    for text in ("/* eggfuse's wrapper */\n", "", *edits):
        header.write_text(text)
        before = contents()
        for name in ("net.o", "libnet.so"):
            with pytest.raises(eggfuse.OptionError, match=r"net\.h: .* did not write"):
                fast.export(name)
        assert contents() == before


def test_a_failed_link_changes_neither_file(fast, monkeypatch):
    fast.export("net.o", name="first")
    Path("libnet.so").write_text("old")
    before = contents()
    monkeypatch.setenv("CC", "false")
    with pytest.raises(eggfuse.UnsupportedError, match="could not link"):
        fast.export("libnet.so")
    assert contents() == before


def test_a_traces_files_replace_only_those_of_an_earlier_trace():
    target = eggfuse.targets.get("gemmini")
    trace = {"name": "k", "program": [], "memory_before": "AAAA", "memory_after": "AAAB"}
    target.export(trace, ".")
    listing, *others = target.export(trace | {"memory_after": "AAAC"}, ".")
    assert Path("k.after.bin").read_bytes() == b"\0\0\2"
    assert target.assemble(listing.read_text()) == []
    for path in (listing, *others):
        ours = path.read_bytes()
        path.write_bytes(ours + b"mine")
        before = contents()
        with pytest.raises(eggfuse.OptionError, match="did not write"):
            target.export(trace, ".")
        assert contents() == before
        path.write_bytes(ours)
    with pytest.raises(eggfuse.OptionError, match="will not do"):
        target.export(trace | {"name": "../k"}, "inner")


def test_a_full_cache_drops_only_its_own_files(monkeypatch):
    monkeypatch.setattr(store, "folder", Path)
    monkeypatch.setattr(entries, "MOST_BYTES", 200_000)
    Path("programs/folder").mkdir(parents=True)
    Path("programs/thesis.c").write_text("mine")
    entries.write("old", b"1")
    for name in os.listdir("programs"):
        os.utime(Path("programs", name), (0, 0))
    entries.write("new", b"2")
    assert sorted(os.listdir("programs")) == ["folder", "new", "thesis.c"]
