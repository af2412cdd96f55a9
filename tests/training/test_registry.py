import sqlite3
from contextlib import closing

import pytest

from secagg import StorageError, UsageError
from secagg.training import PlanRegistry

SOURCE = """
from pathlib import Path
from digits_plan import Digits
Path({marker!r}).touch()
class Sent(Digits): ...
"""


def test_source_runs_only_once_approved(sites, tmp_path):
    registry, marker = PlanRegistry(tmp_path / "plans.db"), tmp_path / "ran"
    federation, source = sites(registry=registry, policy="off"), SOURCE.format(marker=str(marker))
    request = federation.request(plan="Sent", source=source)
    assert "is not registered" in federation.a.run(request).reason
    digest = registry.register(source, name="it's'; DROP TABLE plans")
    assert "is not approved" in federation.a.run(request).reason
    assert not marker.exists()

    registry.approve(digest)
    assert registry.register(source) == digest
    assert federation.a.run(request).ok
    edited = federation.request(plan="Sent", source=source + " ")
    assert "is not registered" in federation.a.run(edited).reason

    registry.reject(digest)
    assert "is not approved" in federation.a.run(request).reason
    (entry,) = PlanRegistry(tmp_path / "plans.db").list()
    assert (entry.hash, entry.status, entry.source) == (digest, "rejected", source)


def test_approval_is_required_unless_switched_off(sites, tmp_path):
    source = SOURCE.format(marker=str(tmp_path / "ran"))
    strict, lax = sites(policy="off"), sites(policy="off", require_approval=False)
    request = strict.request(plan="Sent", source=source)
    assert strict.a.run(request).outcome == "refused"
    assert lax.a.run(request).ok
    assert "no plan named 'Sent'" in lax.a.run(strict.request(plan="Sent")).reason
    assert "defines no" in lax.a.run(strict.request(plan="Path", source=source)).reason


def test_unknown_hashes_and_foreign_files_are_errors(tmp_path):
    with pytest.raises(UsageError, match="register"):
        PlanRegistry(tmp_path / "plans.db").approve("00")
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    (tmp_path / "text").write_text("words " * 100)
    for name in ("other.db", "text"):
        with pytest.raises(StorageError, match=name):
            PlanRegistry(tmp_path / name)
