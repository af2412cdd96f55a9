"""A study on one machine: real sites with throwaway keys, which are called directly."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._base.checks import text
from .._base.errors import SecaggError, StorageError, UsageError, in_words
from .._base.files import make_folder, patiently
from .._link.remote import RemoteSites, throwaway_server
from .._node.site_folder import SiteFolder
from .._protocol.agreement import study_of
from .._protocol.pinned_study import PinnedStudy
from .._protocol.session import Terms
from .._tables.reader import FileOptions
from . import progress
from .agreed import AgreedStudy
from .consent import Acceptance
from .result import RunOutcome
from .server import check_unused, run_stages
from .state import TRAINING
from .worker import PinnedWorker

log = logging.getLogger("secagg.study")

FOLDER = "rehearsal"  # in the run's folder, until the run has ended, so that it can be resumed


def rehearse(
    study: PinnedStudy,
    source: bytes | None,
    data: Mapping[str, Any],
    file_options: FileOptions,
    out: Path,
) -> RunOutcome:
    names, folder = sorted(text("a site's name", name) for name in data), out / FOLDER
    if len(names) < 3:
        raise UsageError(f"a secure sum needs three sites, and there are {len(names)}; add more")
    configs = {name: folder / f"site{index}" / "site.json" for index, name in enumerate(names)}
    terms = _terms(study, configs, out)
    agreed, workers = AgreedStudy(terms, fixes_seeds=True), {}
    try:
        if not (out / progress.FOLDER).exists():
            check_unused(agreed, out)
        for name, config in configs.items():
            path = _path(agreed, name, data[name])
            acceptance = Acceptance(SiteFolder.load(config), agreed, path, file_options, source)
            if acceptance.replaces_data:
                raise StorageError(f"{out} holds a rehearsal on other data; choose another folder")
            for note in acceptance.notes:
                log.warning("%s: %s", name, note)
            acceptance.accept()
            workers[name] = PinnedWorker(config, "cpu", fixes_seeds=True, data=data[name])

        def exchange(messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
            """A site's failure is the user's own mistake here, so it is raised."""
            for name, message in messages.items():
                reply = workers[name].handle(message)
                if (error := workers[name].last_error) is not None:
                    raise UsageError(f"site {name!r} failed: {in_words(error)}") from error
                yield name, reply

        sites = RemoteSites(exchange, identity=folder / "server.key", terms=terms)
        outcome = RunOutcome(agreed)
        run_stages(outcome, source, sites, out)
    except SecaggError:
        _discard(out, terms)
        raise
    patiently(shutil.rmtree, folder)
    return outcome


def _terms(study: PinnedStudy, configs: Mapping[str, Path], out: Path) -> Terms:
    """Those of the rehearsal that was cut short in `out`, or new ones."""
    folder = out / FOLDER
    path = folder / "rehearsal.terms"
    if path.exists():
        terms = Terms.load(path)
        if study_of(terms) != study or [node.name for node in terms.nodes] != list(configs):
            raise StorageError(f"{out} holds a part of another rehearsal; choose another folder")
        return terms
    if (out / progress.FOLDER).exists():
        raise StorageError(f"{out} holds another run; choose another folder")
    make_folder(out, private=False)
    sites = []
    for name, config in configs.items():
        make_folder(config.parent)
        sites.append(
            SiteFolder.load(config) if config.exists() else SiteFolder.create(config, name)
        )
    server = throwaway_server(list(configs))
    server.save(folder / "server.key", overwrite=True)
    terms = Terms([site.public for site in sites], server.public, study=study)
    terms.save(path)
    return terms


def _path(study: AgreedStudy, name: str, data: object) -> Path | None:
    if isinstance(data, str | os.PathLike):
        return Path(data)
    if study.description.columns:
        raise UsageError(f"the study is on tables, so give {name!r} the path of its file")
    return None


def _discard(out: Path, terms: Terms) -> None:
    """After a mistake the study or its data will change, so the folder must be free for that."""
    saved = progress.Progress(out, terms, TRAINING)
    saved.load()
    if len(saved.notes.get("rows", ())) < 2:  # No round has trained.
        shutil.rmtree(out / progress.FOLDER, ignore_errors=True)
        patiently(shutil.rmtree, out / FOLDER)
