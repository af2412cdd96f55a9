"""Files on Windows. `posix` says what each call does, and the comments here say what differs.

Most of it comes from two facts. A file has an access list in place of a mode. And a file that any
program has open or mapped cannot be removed, renamed or replaced.
"""

import errno
import glob
import msvcrt
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import ntsecuritycon
import pywintypes
import win32api
import win32file
import win32security
import winerror

assert sys.platform == "win32"  # which tells a type checker to skip the rest elsewhere

NOT_OFFERED = (errno.EINVAL, errno.EACCES)

# SQLite syncs no folder here, so a power cut could bring back a journal that it has removed, and
# undo a commit. In this mode it commits by emptying the journal, and syncs that.
JOURNAL_MODE = "TRUNCATE"

_SCANNER_WAIT_SECONDS, _SCANNER_PAUSE_SECONDS = 600, 0.02
_READ_AND_WRITE = win32file.GENERIC_READ | win32file.GENERIC_WRITE
_SHARED = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE
_DEVICES = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\..*)?", re.IGNORECASE)


def make_file(path: Path, *, private: bool) -> None:
    if private:
        _create_private(path, win32file.FILE_ATTRIBUTE_NORMAL).Close()
    else:
        path.touch(exist_ok=False)


def make_folder(path: Path, *, private: bool) -> None:
    if private:
        with _as_os_error(path):
            win32file.CreateDirectoryW(str(path), _user_alone(inherited=True))
    else:
        path.mkdir()


def is_private(path: Path) -> bool:
    with _as_os_error(path):
        security = win32security.GetFileSecurity(str(path), win32security.DACL_SECURITY_INFORMATION)
    entries = security.GetSecurityDescriptorDacl()
    if entries is None:  # No list lets everybody in.
        return False
    trusted = [_user(), win32security.CreateWellKnownSid(win32security.WinLocalSystemSid)]
    return all(entries.GetAce(index)[-1] in trusted for index in range(entries.GetAceCount()))


def prepare_journal(path: Path) -> None:
    # One that SQLite made would take the folder's access list.
    with suppress(FileExistsError):
        make_file(path, private=True)


def temporary_file(folder: Path) -> IO[bytes]:
    # It has a name, but is shared with nobody.
    path = folder / f".secagg-{secrets.token_hex(8)}.copy"
    handle = _create_private(path, win32file.FILE_FLAG_DELETE_ON_CLOSE)
    return open(msvcrt.open_osfhandle(handle.Detach(), os.O_RDWR | os.O_NOINHERIT), "w+b")


def load(path: Path) -> memoryview:
    # Read, as a map would pin the file for as long as any array is a view of it.
    with path.open("rb") as file:
        content = memoryview(bytearray(os.fstat(file.fileno()).st_size))
        return content[: file.readinto(content)]


def take_free_name(draft: Path, target: Path) -> None:
    # Only a scanner opens a draft, and it lets go in the end. The draft may be the only copy of a
    # spent round's reply, so it is worth a long wait.
    deadline = time.monotonic() + _SCANNER_WAIT_SECONDS
    while True:
        try:
            draft.rename(target)  # which replaces nothing here
            return
        except PermissionError as error:
            if error.winerror != winerror.ERROR_SHARING_VIOLATION or time.monotonic() > deadline:
                raise
        time.sleep(_SCANNER_PAUSE_SECONDS)


def may_be_in_use(error: OSError) -> bool:
    return isinstance(error, PermissionError)  # A true lack of rights looks the same.


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    try:
        with _as_os_error(folder), _opened(folder, win32file.GENERIC_WRITE) as handle:
            win32file.FlushFileBuffers(handle)
    except OSError as error:
        if error.errno not in NOT_OFFERED:
            raise


def locked(path: Path) -> AbstractContextManager[object]:
    return filelock.FileLock(path)


def hold_folder(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT)  # To be open is enough.


def remove_unless_held(folder: Path, free_name: Path) -> None:
    if folder.lstat().st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:  # a link
        return
    if not os.listdir(folder):
        folder.rmdir()  # This fails if its maker has come to hold it meanwhile.
        return
    # The lock is the first file in it. So if that can go or is gone, the maker has let go.
    (folder / "lock").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def changed_at(path: Path, found: os.stat_result) -> int:
    # `found.st_ctime` is the time of creation here.
    with _as_os_error(path), _opened(path, ntsecuritycon.FILE_READ_ATTRIBUTES) as handle:
        times = win32file.GetFileInformationByHandleEx(handle, win32file.FileBasicInfo)
    return int(times["ChangeTime"].timestamp() * 1e9)


def for_long_names(folder: Path) -> Path:
    # Unless an administrator has lifted the limit, other paths end at 259 characters.
    path = os.path.abspath(folder)
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return Path(path)
    if path.startswith("\\\\"):  # \\server\share
        return Path("\\\\?\\UNC\\" + path.removeprefix("\\\\"))
    return Path("\\\\?\\" + path)


def is_device_name(stem: str) -> bool:
    return _DEVICES.fullmatch(stem) is not None


def expand_wildcards(paths: list[str]) -> list[str]:
    # Windows's shells leave that to the program. Only * and ? are wildcards here, so [ is escaped.
    expanded = []
    for path in paths:
        files = []
        if "*" in path or "?" in path:
            files = sorted(glob.glob(path.replace("[", "[[]")))
        expanded += files or [path]
    return expanded


def memory_bytes() -> int:
    return int(win32api.GlobalMemoryStatusEx()["TotalPhys"])


def _user() -> Any:
    process = win32api.GetCurrentProcess()
    with closing(win32security.OpenProcessToken(process, win32security.TOKEN_QUERY)) as token:
        return win32security.GetTokenInformation(token, win32security.TokenUser)[0]


def _user_alone(*, inherited: bool) -> Any:
    """An access list with one entry. It is protected, so that the folder's list adds no others."""
    passed_on = win32security.OBJECT_INHERIT_ACE | win32security.CONTAINER_INHERIT_ACE
    entries = win32security.ACL()
    entries.AddAccessAllowedAceEx(
        win32security.ACL_REVISION,
        passed_on if inherited else 0,
        ntsecuritycon.FILE_ALL_ACCESS,
        _user(),
    )
    attributes = win32security.SECURITY_ATTRIBUTES()
    attributes.bInheritHandle = False
    security, protected = attributes.SECURITY_DESCRIPTOR, win32security.SE_DACL_PROTECTED
    security.SetSecurityDescriptorDacl(True, entries, False)
    security.SetSecurityDescriptorControl(protected, protected)
    return attributes


def _create_private(path: Path, flags: int) -> Any:
    access = _user_alone(inherited=False)
    with _as_os_error(path):
        return win32file.CreateFileW(
            str(path), _READ_AND_WRITE, 0, access, win32file.CREATE_NEW, flags, None
        )


def _opened(path: Path, rights: int) -> AbstractContextManager[Any]:
    """Open a file or a folder. Other programs can still read, write and remove it."""
    even_a_folder = win32file.FILE_FLAG_BACKUP_SEMANTICS
    return closing(
        win32file.CreateFileW(
            str(path), rights, _SHARED, None, win32file.OPEN_EXISTING, even_a_folder, None
        )
    )


@contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        raise OSError(None, error.strerror, str(path), error.winerror) from None
