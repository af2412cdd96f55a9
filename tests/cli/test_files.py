"""Files appear whole or not at all, whatever kills the writer and whatever the disk lacks."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from secagg import StorageError
from secagg._base import files


def refuse(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture(params=["unnamed drafts", "named drafts"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return tmp_path


def kill_while_writing(path, opening):
    script = (
        "import os, sys; from secagg._base import files\n"
        f"with files.{opening}(sys.argv[1], overwrite=True) as draft:\n"
        "    getattr(draft, 'write_bytes', getattr(draft, 'write', None))(bytes(99999))\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs Linux")
def test_a_killed_stream_leaves_nothing(tmp_path):
    files.write_file(tmp_path / "saved", b"old")
    kill_while_writing(tmp_path / "saved", "new_stream")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_next_write_clears_a_killed_draft_and_spares_a_live_one(tmp_path):
    with files.new_file(tmp_path / "live") as draft:
        kill_while_writing(tmp_path / "killed", "new_file")
        assert len(os.listdir(tmp_path)) == 2
        files.write_file(tmp_path / "other", b"")
        draft.write_bytes(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["live", "other"]
    assert (tmp_path / "live").read_bytes() == b"whole"


def test_writers_in_one_folder_do_not_disturb_each_other(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: files.write_file(folder / str(n), b"%d" % n), range(300)))
    assert sorted(int(path.read_bytes()) for path in folder.iterdir()) == list(range(300))


def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(folder, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    files.write_file(folder / "a", b"x", private=True)
    assert stat.S_IMODE((folder / "a").stat().st_mode) == 0o600
    monkeypatch.setattr(os, "fsync", refuse(errno.EIO))
    with pytest.raises(StorageError, match="Input/output"):
        files.write_file(folder / "a", b"y", overwrite=True)
    assert [path.read_bytes() for path in folder.iterdir()] == [b"x"]


def test_a_disk_without_links_or_locks(folder, monkeypatch):
    monkeypatch.setattr(os, "link", refuse(errno.EINVAL))
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOLCK))
    files.write_file(folder / "a", b"x", private=True)
    assert [path.read_bytes() for path in folder.iterdir()] == [b"x"]
    assert stat.S_IMODE((folder / "a").stat().st_mode) == 0o600


def test_room_is_taken_with_zeros_where_it_cannot_be_asked_for(folder, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EINVAL), raising=False)
    with files.new_stream(folder / "a") as file:
        files.reserve(file, 4)
        file.write(b"ab")
    assert (folder / "a").read_bytes() == b"ab\0\0"


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, then=lambda: None):
        with files.new_folder(tmp_path / "model", overwrite=True) as draft:
            (draft / name).touch()
            then()

    write("first")
    with pytest.raises(StorageError):
        write("cut", refuse(errno.ENOSPC))
    assert os.listdir(tmp_path / "model") == ["first"]
    write("second")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "second"]
