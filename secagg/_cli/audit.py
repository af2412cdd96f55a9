"""For a site's operator: what it has sent, refused and spent, and its keys and failures."""

import math
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from .._base.errors import StorageError
from .._codec.kinds import Kind
from .._node.ledger import LedgerEntry, read_ledger
from .._node.log import Release
from .._node.node_file import NodeFile
from .._node.permit import failures_of
from .._node.site_config import SiteConfig
from .._node.site_folder import SiteFolder
from .._node.site_runs import Runs
from .._protocol.agreement import study_of
from .._study.refusals import Refusals
from .._study.state import STAGES
from .arguments import Commands, add_command
from .inspection import kind_of
from .parties import open_site
from .terminal import say, show, table, warn


def declare_audit(commands: Commands) -> None:
    parser = add_command(commands, "audit", _audit, "list what has left a site, and privacy spent")
    parser.add_argument("file", help="a site's configuration, a node's file, or a ledger")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with all names")


def _audit(arguments: Namespace) -> None:
    facts, releases, entries = _records(arguments.file)
    if arguments.json:
        ledger = [{"time": e.time, "purpose": e.purpose, **asdict(e.cost)} for e in entries]
        show(facts | {"releases": [*map(asdict, releases)], "ledger": ledger}, as_json=True)
        return
    keys, refusals = facts.pop("keys", None), facts.pop("refusals", None)
    show(facts)
    if keys:
        say("")
        say("runs that still hold keys; `secagg erase-keys` erases them:")
        table([run | {"session": run["session"][:8]} for run in keys])
    if "name" in facts:
        say("")
        sent = f"{sum(each.bytes for each in releases):,} bytes in {len(releases)} records"
        if facts["records_since"]:
            sent += f" since {facts['records_since']}"
        say(f"sent: at least {sent}, as records are missing" if facts["gaps"] else f"sent: {sent}")
        table([_release_row(each) for each in releases])
    if refusals:
        say("")
        say("refused:")
        table(refusals)
    if entries:
        say("")
        say("privacy ledger:")
        table([_ledger_row(each) for each in entries])


def _records(path: str) -> tuple[dict[str, Any], list[Release], list[LedgerEntry]]:
    kind = kind_of(path)
    if kind is Kind.LEDGER:
        entries = read_ledger(path)
        return {"entries": len(entries)}, [], entries
    ledger, since, gaps, of_study = None, None, [], {}
    if kind is None:
        # Looked at first, since loading a site with a budget may make its folder.
        runs = Runs(SiteConfig.load(path).state)
        has_records = runs.began() is not None or bool(runs.node_files())
        site = SiteFolder.load(path)
        since, gaps = site.runs.began(), _gaps(site, has_records)
        name, rules, failures, releases = site.name, site.rules, site.failures, site.log()
        ledger = site.config.budget and site.config.budget["ledger"]
        keys = _held_keys(map(site.run_file, site.runs.node_files()))
        of_study = _study_facts(site)
    else:
        file = NodeFile.open(path)
        name, rules, releases = file.public.name, file.rules, file.releases()
        failures, keys = failures_of(file).count(), _held_keys([file])
        if (unlogged := file.round_count() - len({(r.round, r.tag) for r in releases})) > 0:
            gaps.append(f"{unlogged} rounds were answered by a release that kept no log")
    for gap in gaps:
        warn(f"note: {gap}")
    facts: dict[str, Any] = {"name": name, "terms": rules and rules.terms, "failures": failures}
    facts |= {"max_failures": rules and rules.max_failures, "budget": None}
    facts |= {"records_since": since, "gaps": len(gaps), "keys": keys} | of_study
    if rules and (budget := rules.budget):
        spent = budget.spent
        facts["budget"] = {
            "spent": spent if math.isfinite(spent) else "unbounded",
            **{each: getattr(budget, each) for each in ("epsilon", "delta", "unit")},
        }
        return facts, releases, budget.entries()
    # Between a new key and new terms the site has no budget in force, but its ledger stands.
    return facts, releases, read_ledger(ledger) if ledger and ledger.exists() else []


def _study_facts(site: SiteFolder) -> dict[str, Any]:
    """The study that the site has accepted, if any, and all that it has refused under one."""
    from .._study.record import StudyRecord

    facts: dict[str, Any] = {}
    if (terms := site.accepted_terms()) is not None and (study := study_of(terms)) is not None:
        record = StudyRecord(site.state, terms.fingerprint)
        facts["study"] = study.title
        if (consent := record.consent()) is not None and consent.digest is not None:
            facts |= {"data": consent.data, "data_sha256": consent.digest.sha256}
            if sheet := consent.file_options.get("sheet"):
                facts["sheet"] = sheet
        for stage in STAGES:
            if (state := record.state(stage)) is not None:
                facts[stage] = {"step": state.step, "digest": state.digest.hex()}
    refusals = Refusals(site.state)
    if refusals.is_full:
        warn("note: the list of refusals is full, so later ones are missing from it")
    if (refused := refusals.all()) or facts:
        facts["refusals"] = refused
    return facts


def _held_keys(files: Iterable[NodeFile]) -> list[dict[str, str]]:
    """The runs that hold keys. Those that have grown too old are erased on the way."""
    runs = []
    for file in files:
        try:
            made = [keys.made for keys in file.handshakes()]
        except StorageError as error:  # A copy that is read-only can still be audited.
            warn(f"note: old keys may remain: {error}")
            continue
        if made:
            since = datetime.fromtimestamp(min(made), timezone.utc).isoformat(timespec="seconds")
            runs.append(
                {"since": since, "session": file.session.fingerprint, "file": str(file.path)}
            )
    return runs


def _gaps(site: SiteFolder, has_records: bool) -> list[str]:
    """Each reason why the site may have sent more than its log shows."""
    if not has_records:
        return [
            f"the state folder {site.state} does not exist, or holds no records. Either this site "
            "has never run, or they are lost, so nobody can tell from here what it has sent"
        ]
    return [
        f"the file of the run {run} is gone, so all that was sent in it is missing here"
        for run in site.runs.lost()
    ]


def _release_row(release: Release) -> dict[str, Any]:
    return {
        "time": release.time,
        "session": release.session[:8],
        "round": release.round,
        "tag": release.tag,
        "what": f"{release.kind} ({release.sum})" if release.sum else release.kind,
        "plan": release.plan,
        "tensors": len(release.tensors),
        "bytes": release.bytes,
        "epsilon": "" if release.epsilon is None else _up(release.epsilon),
        "cohort": ", ".join(release.cohort),
    }


def _ledger_row(entry: LedgerEntry) -> dict[str, Any]:
    cost = entry.cost
    return {
        "time": entry.time,
        "noise": cost.form,
        "multiplier": f"{cost.multiplier:g}",
        "steps": cost.steps,
        "sample rate": f"{cost.sample_rate:g}",
        "purpose": entry.purpose,
    }


def _up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 1000) / 1000:.3f}"


def declare_reset_failures(commands: Commands) -> None:
    summary = "let a site go on that too many failed steps have stopped"
    parser = add_command(commands, "reset-failures", _reset_failures, summary)
    parser.add_argument("file", help="a site's configuration, or a node's file")


def _reset_failures(arguments: Namespace) -> None:
    if kind_of(arguments.file) is None:
        site = open_site(arguments.file)
        count = site.failures
        site.reset_failures()
    else:
        failures = failures_of(NodeFile.open(arguments.file))
        count = failures.count()
        failures.reset()
    say(f"failures: {count}, now 0; `secagg audit` still lists those that were reported")
