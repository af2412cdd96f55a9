"""A site's replies at the two ends of a run: to its greeting, and to its last message."""

from collections.abc import Iterable
from pathlib import Path

from .._node.site_folder import SiteFolder
from .._parties.run_files import erase_updates, run_in
from .._parties.steps import NEWEST
from .messages import Hello, SiteTask, work_reply


def greeting(folder: SiteFolder, task: SiteTask, functions: Iterable[str]) -> bytes:
    rules = folder.rules
    if task.session is not None:  # Other terms are refused before any round opens.
        folder.check_session(task.session, is_new=False)
    return Hello(
        public=folder.public,
        ticket=folder.ticket_for(task.tickets.get(folder.name)),
        newest=NEWEST,
        functions=tuple(functions),
        sums=None if rules is None else tuple(rules.sums),
        validation_ratio=None if rules is None else rules.validation_ratio,
        max_key_days=folder.max_key_days,
    ).to_bytes()


def end_run(folder: SiteFolder, task: SiteTask, states: Path) -> bytes:
    """No node is opened, since the site may no longer accept the run's terms."""
    ticket = task.tickets.get(folder.name, "")
    if task.session is not None and folder.runs.was_issued(ticket):
        folder.erase_keys(ticket)
        erase_updates(states, run_in(folder.runs.node_file(ticket), task.session))
    return work_reply(b"", for_good=False)
