"""What is different about files on Windows. `run` starts these tests with Windows's Python."""

import errno
import hashlib
import mmap
import os
import pkgutil
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from own_loop import Federation, shift, shifted
from safetensors.numpy import load_file, save_file

from secagg import Identity, Node, Session, StorageError, Terms, UsageError
from secagg._base import files, scratch
from secagg._base.system import system
from secagg._cli import _parser
from secagg._cli.checking import private_copy
from secagg._cli.checkpoints.checkpoint import check_memory
from secagg._node.database import transaction
from secagg._parties.array_file import read_arrays, write_arrays
from secagg._study.data_digest import digest_data
from secagg._study.folder import ExchangeFolder

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def secagg(*words):
    """The installed command, with its words as a shell of Windows passes them."""
    command = [Path(sys.prefix, "Scripts", "secagg.exe"), *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def readers_of(path):
    import win32security

    security = win32security.GetFileSecurity(str(path), win32security.DACL_SECURITY_INFORMATION)
    entries = security.GetSecurityDescriptorDacl()
    users = [entries.GetAce(index)[-1] for index in range(entries.GetAceCount())]
    names = {win32security.LookupAccountSid(None, user)[0] for user in users}
    return names - {"SYSTEM"}  # which wine adds to every list


def spy_on(name, monkeypatch):
    """Return a list that gets the arguments of each call."""
    real, calls = pkgutil.resolve_name(name), []
    monkeypatch.setattr(name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def new_node(path):
    keys = [Identity.generate(name) for name in ("a", "b", "c", "hub")]
    return Node.create(path, Session([key.public for key in keys[:3]], keys[3].public), keys[0])


def open_for_a_moment(path):
    """As a virus scanner has it."""
    file = open(path, "rb")  # noqa: SIM115
    threading.Timer(0.3, file.close).start()


def test_keys_and_a_sites_state_are_their_owners_alone():
    import win32api

    secagg("site", "north")
    secagg("identity", "hub", "-o", "hub.key")
    new_node("a.db")
    files.make_folder(Path("state"))
    for path in "north.key", "hub.key", "a.db", "state":
        assert readers_of(path) == {win32api.GetUserName()}
        assert system.is_private(Path(path))
    assert readers_of("north.pub") > {win32api.GetUserName()}
    assert not system.is_private(Path("north.pub"))


def test_a_private_list_takes_nothing_from_its_folder_and_passes_itself_on(monkeypatch):
    """Wine neither inherits entries nor keeps their flags, so this looks at what is asked for."""
    import win32security as security

    calls = spy_on("win32file.CreateDirectoryW", monkeypatch)
    files.make_folder(Path("state"))
    ((_, attributes),) = calls
    asked = attributes.SECURITY_DESCRIPTOR
    assert asked.GetSecurityDescriptorControl()[0] & security.SE_DACL_PROTECTED
    (_, flags), _, _ = asked.GetSecurityDescriptorDacl().GetAce(0)
    assert flags == security.OBJECT_INHERIT_ACE | security.CONTAINER_INHERIT_ACE


def test_a_journal_is_private_in_any_folder_and_is_emptied_to_commit():
    def change(database):
        database.execute("UPDATE node SET rules = 'null'")
        return journal.stat().st_size, system.is_private(journal)

    new_node("a.db")
    journal = Path("a.db-journal")
    size, was_private = transaction(Path("a.db"), change, StorageError, changes=True)
    assert (size > 0, was_private) == (True, True)
    assert journal.stat().st_size == 0


def test_a_new_file_and_its_name_are_synced(monkeypatch):
    contents = spy_on("os.fsync", monkeypatch)
    names = spy_on("win32file.FlushFileBuffers", monkeypatch)
    files.write_file("key", b"new")
    assert (len(contents), len(names)) == (1, 1)


def test_a_reply_outwaits_a_slow_scanner(monkeypatch):
    monkeypatch.setattr(files, "IN_USE_WAIT_SECONDS", 0.01)
    with files.new_stream("reply") as draft:
        draft.write(b"the only copy")
        open_for_a_moment(draft.name)
    assert Path("reply").read_bytes() == b"the only copy"


def test_a_file_that_another_program_has_open_for_a_moment_is_waited_for():
    path = Path("saved")
    files.write_file(path, b"old")
    open_for_a_moment(path)
    files.write_file(path, b"new", overwrite=True)
    assert path.read_bytes() == b"new"
    open_for_a_moment(path)
    files.remove_file(path)
    assert not os.listdir()


def test_a_file_that_stays_open_is_named_and_kept(monkeypatch):
    monkeypatch.setattr(files, "IN_USE_WAIT_SECONDS", 0.1)
    files.write_file("table.csv", b"old")
    with open("table.csv", "rb"), pytest.raises(StorageError, match=r"table\.csv.*has it open"):
        files.write_file("table.csv", b"new", overwrite=True)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"table.csv": b"old"}


def test_a_name_that_is_taken_meanwhile_is_not_overwritten():
    with pytest.raises(StorageError, match="exists already"), files.new_file("key"):
        Path("key").write_bytes(b"another's")
    assert Path("key").read_bytes() == b"another's"


def test_a_model_that_was_read_does_not_pin_its_file():
    path = Path("held.model")
    write_arrays(path, {"w": np.ones(5000)}, {})
    held, _ = read_arrays(path)
    write_arrays(path, {"w": np.zeros(5000)}, {})
    path.unlink()
    assert (held.array("w") == 1).all()


def test_no_other_program_can_open_the_copy_of_a_patch():
    Path("patch").write_bytes(b"checked")
    Path("out").mkdir()
    copy = private_copy("patch", Path("out"))
    assert isinstance(copy.obj, mmap.mmap)
    (path,) = Path("out").iterdir()
    others = os.O_RDWR | os.O_TEMPORARY  # as it must be, to share a file that will be deleted
    with pytest.raises(PermissionError):
        os.open(path, others)
    assert copy == b"checked"
    del copy
    assert not os.listdir("out")


def test_the_next_write_clears_a_killed_draft_and_spares_a_live_one():
    killed = (
        "import os; from secagg._base import files\n"
        "with files.new_stream('killed'): os.kill(os.getpid(), 9)"
    )
    with files.new_file("live") as draft:
        assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
        assert len(os.listdir()) == 2
        files.write_file("other", b"")
        draft.write_bytes(b"whole")
    assert sorted(os.listdir()) == ["live", "other"]
    assert Path("live").read_bytes() == b"whole"


def test_writers_in_one_folder_do_not_disturb_each_other():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: files.write_file(str(n), b"%d" % n), range(100)))
    assert sorted(int(path.read_bytes()) for path in Path().iterdir()) == list(range(100))


def test_a_scratch_folder_is_private_and_goes():
    with scratch.scratch_folder(in_memory=True) as folder:
        assert system.is_private(folder.parent)
    assert not folder.parent.exists()


def test_a_change_of_data_shows_though_its_time_was_set_back():
    data = Path("north.csv")
    data.write_bytes(b"age\n50\n")
    accepted, written = digest_data(data), data.stat().st_mtime_ns
    assert digest_data(data, accepted) is accepted
    time.sleep(0.05)
    data.write_bytes(b"age\n51\n")
    os.utime(data, ns=(written, written))
    assert digest_data(data, accepted).sha256 != accepted.sha256


def test_a_folder_of_data_has_the_digest_that_it_has_on_linux():
    for name in "a", "B":
        Path(name).write_text(name)
    names = [len(name).to_bytes(4, "little") + name for name in (b"B", b"a")]
    digests = [hashlib.sha256(name).digest() for name in (b"B", b"a")]
    assert digest_data(Path()).sha256 == hashlib.sha256(b"".join(names + digests)).hexdigest()


def test_a_packed_checkpoint_is_held_to_the_machines_memory():
    check_memory("small.npz", 2**20)
    with pytest.raises(UsageError, match="more than this machine's memory"):
        check_memory("liar.npz", 2**60)


@pytest.mark.parametrize("start", ["Åse 100% #1", r"\\hospital\share"])
def test_sites_work_in_folders_with_any_name_and_on_a_share(start, tmp_path):
    """`run` has made the share, as a folder of wine's."""
    folder = tmp_path / start / tmp_path.name
    folder.parent.mkdir(exist_ok=True)
    federation = Federation(folder)
    federation.train = shift
    mean = federation.server(bits=16).round({"w": np.zeros(300, "f4")}).mean
    np.testing.assert_allclose(mean["w"], shifted("abc"), atol=1e-3)
    shutil.rmtree(folder)


def test_an_outbox_is_not_held_to_260_characters(tmp_path):
    """Wine has no such limit, so this looks at the form of the path."""
    from secagg._parties.run_files import RunFiles

    for folder, start in [
        (r"C:\a\..\state", r"\\?\C:\state"),
        (r"\\hospital\share\state", r"\\?\UNC\hospital\share\state"),
        (r"\\?\C:\state", r"\\?\C:\state"),
    ]:
        assert str(RunFiles(Path(folder), "0", ".reply").path("1")) == rf"{start}\0-1.reply"


def test_the_exchange_folder_waits_for_programs_that_hold_its_files(monkeypatch):
    def denied_at_first(call):
        def deny_or_call(path, *arguments):
            if (call, path) not in denied:
                denied.add((call, path))
                raise PermissionError(errno.EACCES, "Access is denied")
            return call(path, *arguments)

        return deny_or_call

    denied = set()
    for name in "exists", "read_bytes", "replace":
        monkeypatch.setattr(Path, name, denied_at_first(getattr(Path, name)))
    keys = [Identity.generate(name).public for name in ("a", "b", "c", "hub")]
    folder = ExchangeFolder(Path("shared"), Terms(keys[:3], keys[3]))

    def handle(message):
        open_for_a_moment(next(Path("shared").glob("*.message")))
        return message

    site = threading.Thread(target=folder.serve, args=("a", handle), daemon=True)
    site.start()
    assert dict(folder.exchange({"a": b"hello"}, 30)) == {"a": b"hello"}
    folder.finish()
    site.join(30)
    assert not site.is_alive()


def test_the_command_expands_wildcards_and_takes_either_separator():
    Path("in [1]").mkdir()
    for value in 1, 2, 6:
        save_file({"w": np.full(3, value, "f4")}, f"in [1]/{value}.safetensors")
    for out in "one/", "two\\":
        secagg("simulate", r"in [1]\*.safetensors", "-o", out)
        assert load_file(f"{out}model.safetensors")["w"].tolist() == [3, 3, 3]


def test_an_options_value_is_no_wildcard():
    Path("a.csv").touch()
    arguments = _parser().parse_args(["train", "--label", "y", "--missing-code", "*", "*.csv"])
    assert (arguments.missing_code, arguments.files) == (["*"], ["a.csv"])


def test_a_party_may_have_a_devices_name():
    secagg("identity", "Aux")
    secagg("site", "con", "-o", "site.json")
    assert Identity.load("%41ux.identity").name == "Aux"
    assert Identity.load("site.key").name == "con"
