import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from secagg import PeerError, StorageError, UsageError
from secagg._node.accounting import Cost, epsilon_of
from secagg._node.ledger import (
    Budget,
    budget_fields,
    budget_from_fields,
    ledger_id,
    read_ledger,
    record,
)

STEP = Cost("joint", 10.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "site.ledger"


def test_every_form_adds_up_across_restarts(path):
    costs = [STEP, Cost("update", 20, 1, 1, 3, 1e4, 650), Cost("local", 2, 30, 0.05), STEP]
    assert Budget(3, 1e-5, path).spent == 0
    totals = [Budget(3, 1e-5, path).debit(cost, f"it's {n}") for n, cost in enumerate(costs)]
    budget = Budget(3, 1e-5, path)
    assert totals == sorted(set(totals))
    assert budget.spent == pytest.approx(epsilon_of(costs, 1e-5)) == totals[-1]
    assert [entry.cost for entry in budget.entries()] == costs
    assert read_ledger(path)[1].purpose == "it's 1"
    assert Budget(3, 1e-8, path).spent > budget.spent
    assert path.stat().st_mode & 0o077 == 0


def test_without_a_budget_a_release_without_noise_counts_for_good(path):
    record(path, STEP, "noised")
    assert Budget(1, 1e-5, path).spent == epsilon_of([STEP], 1e-5)
    record(path, Cost("local", 0), "not noised")
    record(path, STEP, "noised")
    assert Budget(1, 0.999, path).spent == Budget(1, 1e-5, path).spent == float("inf")


def test_a_refusal_and_a_check_spend_nothing(path):
    budget = Budget(1, 1e-5, path)
    budget.check(STEP)
    for call in budget.check, lambda cost: budget.debit(cost, "too much"):
        for cost in Cost("joint", 1), Cost("local", 0):
            with pytest.raises(PeerError, match="past its budget of 1"):
                call(cost)
    assert budget.entries() == []


def test_a_site_budget_refuses_what_protects_rows_only(path):
    with pytest.raises(PeerError, match="whole site"):
        Budget(100, 1e-5, path, unit="site").debit(STEP, "rows")


def test_racing_nodes_make_one_ledger_and_stay_within_it(path):
    epsilon = epsilon_of([STEP] * 5, 1e-5)

    def attempt(_):
        try:
            return Budget(epsilon, 1e-5, path).debit(STEP, "race")
        except PeerError:
            return None

    with ThreadPoolExecutor(12) as pool:
        granted = list(filter(None, pool.map(attempt, range(24))))
    assert len(set(granted)) == len(granted) == len(read_ledger(path)) == 5


def test_a_killed_process_loses_no_debit_that_returned(path):
    script = (
        "import sys\nfrom secagg._node.ledger import Budget, Cost\n"
        "budget = Budget(1e9, 1e-5, sys.argv[1])\n"
        "while True: print(budget.debit(Cost('joint', 10), 'step'), flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as child:
        said = [child.stdout.readline() for _ in range(10)]
        child.kill()
        said += child.stdout.readlines()
    assert Budget(1e9, 1e-5, path).spent >= float(said[-1])


def test_a_stored_budget_does_not_start_again_at_zero(path):
    budget = Budget(3, 1e-5, path)
    stored = json.loads(json.dumps(budget_fields(budget)))
    assert budget_from_fields(stored) == budget
    assert ledger_id(budget_from_fields(stored)) == ledger_id(Budget(1, 1e-5, path))
    path.unlink()
    with pytest.raises(StorageError, match="is gone"):
        budget_from_fields(stored).debit(STEP, "lost")
    Budget(3, 1e-5, path)
    with pytest.raises(StorageError, match="another ledger"):
        budget_from_fields(stored).debit(STEP, "replaced")


@pytest.mark.parametrize("content", [b"", b"not a database, but long enough to be read as one"])
def test_another_file_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(StorageError, match="ledger"):
        Budget(3, 1e-5, path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("damage", ["UPDATE entries SET steps = -1", "PRAGMA user_version = 99"])
def test_a_ledger_that_cannot_be_read_allows_nothing(path, damage):
    budget = Budget(3, 1e-5, path)
    budget.debit(STEP, "step")
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(damage)
    with pytest.raises(StorageError, match=r"damaged|upgrade"):
        budget.debit(STEP, "step")


@pytest.mark.parametrize("wrong", [{"epsilon": 0}, {"delta": 0}, {"delta": 1}, {"unit": "user"}])
def test_bad_arguments_make_no_file(path, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Budget(**{"epsilon": 1, "delta": 1e-5, "ledger": path, **wrong})
    assert not path.exists()
