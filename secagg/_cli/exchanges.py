"""What the aggregator's commands share: its keys, the replies that come in, and the asks."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from .. import Aggregator, Identity, Session
from .._base.errors import PeerError, StorageError
from .._base.files import make_folder, write_file
from .arguments import Parser
from .outputs import check_output, file_stem
from .terminal import progress, say


def add_aggregator(parser: Parser) -> None:
    parser.add_file("--session", "the session")
    parser.add_file("--identity", "the aggregator's .key file")


def load_aggregator(arguments: Namespace) -> Aggregator:
    return Aggregator(Session.load(arguments.session), Identity.load(arguments.identity))


def add_messages(add: Callable[[BinaryIO], object], paths: list[str]) -> None:
    with progress("adding") as report:
        for done, path in enumerate(paths, 1):
            try:
                with open(path, "rb") as file:
                    add(file)
            except PeerError as error:
                raise PeerError(f"{path}: {error}") from error
            except OSError as error:
                raise StorageError(f"cannot read {path}: {error.strerror}") from error
            report(done, len(paths))


def ask_paths(
    arguments: Namespace, asked: Iterable[str], *, among: Collection[str], inputs: Collection[str]
) -> dict[str, Path]:
    """Make the output folder, and return a file in it that can be written for each node asked."""
    folder, files = Path(arguments.out), _ask_files(among)
    make_folder(folder, private=False)
    paths = {name: folder / files[name] for name in asked}
    for path in paths.values():
        check_output(path, force=arguments.force, inputs=inputs)
    return paths


def write_asks(asks: Mapping[str, bytes], paths: Mapping[str, Path], *, overwrite: bool) -> None:
    for name, ask in asks.items():
        write_file(paths[name], ask, overwrite=overwrite)
        say(f"wrote {paths[name]} for {name}")


def _ask_files(names: Collection[str]) -> dict[str, str]:
    """Number the names that a disk which ignores letter case would confuse."""
    stems = {name: file_stem(name) for name in names}
    uses = Counter(stem.casefold() for stem in stems.values())
    return {
        name: f"{stem}.ask" if uses[stem.casefold()] == 1 else f"{stem}~{number}.ask"
        for number, (name, stem) in enumerate(stems.items(), 1)
    }
