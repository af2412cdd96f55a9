"""Usage: licences.py FOLDER [FILE...]

Gather in FOLDER the licences of the libraries that a wheel carries, and copies of any more files.
GMP has the same licence as gmpy2, which must be installed for its texts. OpenSSL has the same as
secagg.
"""

import shutil
import sys
from importlib import metadata
from pathlib import Path

NOTICE = """\
This wheel carries {name} as a shared library of its own, which can be replaced.
Its source is at {source}, and its licence follows.

"""


def write(folder: Path, name: str, source: str, texts: list[str]) -> None:
    notice = NOTICE.format(name=name, source=source)
    (folder / f"{name}.txt").write_text(notice + "\n".join(texts), encoding="utf-8")


if __name__ == "__main__":
    folder, *more = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    of_gmpy2 = {file.name: file for file in metadata.files("gmpy2") or ()}
    lesser_gpl = [of_gmpy2[name].read_text() for name in ("COPYING.LESSER", "COPYING")]
    apache = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    write(folder, "GMP", "https://gmplib.org", lesser_gpl)
    write(folder, "OpenSSL", "https://openssl-library.org", [apache])
    for file in more:
        shutil.copyfile(file, folder / f"{file.parent.name}.txt")
