"""Damage to a ledger is found, old ledgers open, and a long ledger is as quick as a short one."""

import hashlib
import json
import shutil
import sqlite3
import struct
from contextlib import closing

import pytest
from stored_rounds import V2

from secagg import Budget, StorageError
from secagg._node import ledger_file
from secagg._node.accounting import Cost, epsilon_of
from secagg._node.ledger import ledger_id, read_ledger, read_totals, record

STEP = Cost("joint", 10.0)
# Release 0.2 wrote the stored ledger from these costs, and reported this epsilon.
COSTS = [STEP, Cost("update", 20, 1, 1, 3, 1e4, 650), Cost("local", 2, 30, 0.05), STEP]
STORED_EPSILON = 0.977077772419224


@pytest.fixture
def budget(tmp_path):
    budget = Budget(3, 1e-5, tmp_path / "ledger")
    for number, cost in enumerate(COSTS):
        budget.debit(cost, f"round {number}")
    return budget


@pytest.fixture
def old_ledger(tmp_path):
    return shutil.copy(V2 / "ledger/ledger", tmp_path / "old.ledger")


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def assert_allows_nothing(budget):
    before = budget.ledger.read_bytes()
    for call in (
        lambda: Budget(3, 1e-5, budget.ledger),
        lambda: budget.spent,
        lambda: budget.check(STEP),
        lambda: budget.debit(STEP, "more"),
        lambda: record(budget.ledger, STEP, "more"),
        budget.entries,
    ):
        with pytest.raises(StorageError, match="ledger"):
            call()
    assert budget.ledger.read_bytes() == before


def check_flips(budget, flips):
    """After each flip, a figure or a list that can still be read is the true one."""
    whole = budget.ledger.read_bytes()
    readings = [(lambda: budget.spent, budget.spent), (budget.entries, budget.entries())]
    errors = 0
    for position, bit in flips:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << bit
        budget.ledger.write_bytes(damaged)
        for read, truth in readings:
            try:
                assert read() == truth, (position, bit)
            except StorageError:
                errors += 1
    assert errors > 100


def test_a_flipped_bit_is_an_error_or_changes_nothing(budget):
    used = [position for position, byte in enumerate(budget.ledger.read_bytes()) if byte]
    check_flips(budget, [(position, position % 8) for position in used[::2]])


@pytest.mark.long
def test_every_flipped_bit_is_an_error_or_changes_nothing(budget):
    whole = budget.ledger.read_bytes()
    # Most of the file is the empty middle of its pages.
    used = [at for at in range(len(whole)) if any(whole[max(at - 32, 0) : at + 32])]
    check_flips(budget, [(position, bit) for position in used for bit in range(8)])


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM entries",
        "DELETE FROM entries WHERE rowid = 4",
        "UPDATE entries SET multiplier = 11 WHERE rowid = 4",
        "DELETE FROM summary",
        "DROP TABLE summary",
        "UPDATE summary SET content = replace(content, '10.0', '11.0')",
        "UPDATE ledger SET id = 'another'",
        "DELETE FROM ledger",
        "PRAGMA user_version = 2",
    ],
)
def test_a_damaged_summary_or_newest_entry_stops_every_use(budget, damage):
    execute(budget.ledger, damage)
    assert_allows_nothing(budget)


@pytest.mark.parametrize("lost", [1, 100, 4096, 4097, 3 * 4096, 4 * 4096 - 50])
def test_a_ledger_that_is_cut_short_stops_every_use(budget, lost):
    budget.ledger.write_bytes(budget.ledger.read_bytes()[:-lost])
    assert_allows_nothing(budget)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM entries WHERE rowid = 2",
        "UPDATE entries SET multiplier = 11 WHERE rowid = 1",
        "UPDATE entries SET purpose = 'other' WHERE rowid = 2",
        "UPDATE entries SET time = x'00' WHERE rowid = 3",
    ],
)
def test_a_damaged_older_entry_still_counts_and_fails_every_audit(budget, damage):
    execute(budget.ledger, damage)
    assert budget.debit(STEP, "more") == epsilon_of([*COSTS, STEP], 1e-5)
    with pytest.raises(StorageError, match="is damaged"):
        budget.entries()


def test_an_entry_that_the_summary_lacks_is_counted(budget):
    execute(budget.ledger, "INSERT INTO entries SELECT * FROM entries WHERE rowid = 1")
    assert budget.spent == epsilon_of([*COSTS, STEP], 1e-5)
    assert budget.debit(STEP, "more") == epsilon_of([*COSTS, STEP, STEP], 1e-5)
    assert len(budget.entries()) == 6


def test_a_ledger_of_version_2_is_read_unchanged_and_migrates_with_its_next_entry(old_ledger):
    budget = Budget(3, 1e-5, old_ledger)
    entries = budget.entries()
    assert [entry.cost for entry in entries] == COSTS
    assert entries[3].purpose == "étude, round 3"
    assert budget.spent == pytest.approx(STORED_EPSILON, rel=1e-12)
    expected = budget.check(STEP)
    assert old_ledger.read_bytes() == (V2 / "ledger/ledger").read_bytes()

    assert budget.debit(STEP, "more") == budget.spent == expected
    assert execute(old_ledger, "PRAGMA user_version") == [(3,)]
    assert budget.entries()[:-1] == entries
    assert ledger_id(Budget(3, 1e-5, old_ledger)) == ledger_id(budget)
    execute(old_ledger, "DELETE FROM entries WHERE rowid = 5")
    assert_allows_nothing(budget)


def test_a_ledger_of_version_2_with_a_gap_is_not_migrated(old_ledger):
    budget = Budget(3, 1e-5, old_ledger)
    execute(old_ledger, "DELETE FROM entries WHERE rowid = 2")
    assert_allows_nothing(budget)


def test_a_new_ledger_has_all_its_first_entries_or_does_not_appear(tmp_path):
    def interrupted():
        yield STEP
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ledger_file.create_if_missing(tmp_path / "ledger", interrupted(), "earlier")
    ledger_file.create_if_missing(tmp_path / "ledger", COSTS, "earlier")
    assert [entry.cost for entry in read_ledger(tmp_path / "ledger")] == COSTS


def test_a_round_does_no_more_work_in_a_long_ledger(tmp_path, monkeypatch):
    """The work is counted in instructions of SQLite's virtual machine."""
    connect, instructions = sqlite3.connect, []

    def counting_connect(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: instructions.append(1), 1)
        return database

    def work_of_a_round(length):
        path = tmp_path / f"{length}.ledger"
        ledger_file.create_if_missing(path, [STEP] * length)
        instructions.clear()
        budget = Budget(1e6, 1e-5, path)
        assert budget.check(STEP) == budget.debit(STEP, "budgeted") == budget.spent
        record(path, STEP, "unbudgeted")
        assert read_totals(path) == {STEP: length + 2}
        return len(instructions)

    monkeypatch.setattr(sqlite3, "connect", counting_connect)
    assert work_of_a_round(300) == work_of_a_round(3) > 0


def test_the_summary_is_as_the_format_says(budget):
    def blob(text):
        return struct.pack("<I", len(text.encode())) + text.encode()

    chain = bytes(32)
    for time, purpose, form, *numbers in execute(budget.ledger, "SELECT * FROM entries"):
        texts = struct.pack("<II", len(time), len(purpose)) + (time + purpose).encode()
        cost = blob(form) + struct.pack("<dQdQdQ", *numbers)
        previous, chain = chain, hashlib.sha256(chain + texts + cost).digest()
    ((content, checksum),) = execute(budget.ledger, "SELECT * FROM summary")
    assert checksum == hashlib.sha256(blob(ledger_id(budget)) + content.encode()).digest()
    assert json.loads(content) == {
        "count": 4,
        "previous": previous.hex(),
        "chain": chain.hex(),
        "totals": [
            [["joint", 10.0, 1, 1.0, 0, 0.0, 0], 2],
            [["update", 20.0, 1, 1.0, 3, 1e4, 650], 1],
            [["local", 2.0, 1, 0.05, 0, 0.0, 0], 30],
        ],
    }
