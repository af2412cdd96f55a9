"""Attacks by a server that lies. Each works on nodes without terms, and fails with them."""

import shutil

import numpy as np
import pytest
from rules.federation import KEYS, Federation, session_of, update_of

from secagg import Collector, DropoutError, Node, PeerError, UsageError

GROUPS = [["a", "b", "c"], ["d", "e", "f"]]


def test_a_round_repeated_without_one_node_shows_its_update_and_weight(tmp_path):
    """Node d demands the whole roster. That does not bind the others."""
    results = []
    for parties in (Federation(tmp_path, "abcd", min_nodes=4), Federation(tmp_path, "abcd")):
        collector = parties.open(cohort=list("abcd"[: parties.session.min_nodes]))
        for name in collector.cohort:
            collector.add(parties.upload(name, collector, weight=ord(name)))
        results.append(collector.finish())
    weight = results[0].total_weight - results[1].total_weight
    assert weight == ord("d")
    np.testing.assert_allclose((results[0].sum - results[1].sum) / weight, update_of("d"))


def test_pinned_terms_stop_a_round_without_one_node(tmp_path):
    parties = Federation(tmp_path, "abcd", rules={}, min_nodes=4)
    assert parties.run().nodes == tuple("abcd")
    for laxer in (session_of("abcd"), session_of("abc")):
        with pytest.raises(PeerError, match="rules pin"):
            Node.create(tmp_path / "again.db", laxer, KEYS["a"], rules=parties.rules)
    with pytest.raises(PeerError, match="min_nodes"):
        parties["a"].join(parties.forged("abc"))


def test_groups_stop_a_cohort_without_one_node(tmp_path):
    parties = Federation(tmp_path, "abcdef", rules={}, groups=GROUPS)
    with pytest.raises(UsageError, match="part of the group"):
        parties.open(cohort=list("abcde"))
    with pytest.raises(PeerError, match="part of the group"):
        parties["a"].join(parties.forged("abcde"))
    assert parties.run(cohort="def").nodes == tuple("def")


def test_groups_stop_a_survivor_list_without_one_node(tmp_path):
    groups = [*GROUPS, ["g", "h", "i"]]
    parties = Federation(tmp_path, "abcdefghi", rules={}, groups=groups, threshold=0.5)
    collector = parties.open()
    for name in "abcdefgh":
        collector.add(parties.upload(name, collector))
    with pytest.raises(PeerError, match="part of the group"):
        parties["a"].answer(parties.signature_ask(collector, "a", "abcdefgh"))
    assert parties.finish(collector).nodes == tuple("abcdef")


def two_lists(parties, cohort, twice, first, second):
    """Open the whole cohort with the nodes `first`, and all but its last node with `second`.

    The nodes `twice` answer for both lists, from two copies of their files.
    """
    whole = parties.open(cohort=list(cohort))
    for name in cohort[:-1]:
        whole.add(parties.upload(name, whole))
    whole.save(parties.folder / "round")
    smaller = Collector.load(parties.folder / "round", parties.hub)
    whole.add(parties.upload(cohort[-1], whole))
    copies = {n: Node.open(shutil.copy(parties.path(n), parties.folder / n)) for n in twice}
    with_last = parties.finish(whole, {name: parties[name] for name in twice + first})
    without = parties.finish(smaller, copies | {name: parties[name] for name in second})
    return with_last.sum - without.sum


def test_three_colluders_in_a_cohort_of_seven_open_two_lists(tmp_path):
    parties = Federation(tmp_path, "abcdefghij", threshold=2 / 3, min_nodes=6)
    np.testing.assert_allclose(two_lists(parties, "abcdefg", "abc", "fg", "de"), update_of("g"))


def test_terms_with_colluders_refuse_that_cohort_and_hold_in_the_others(tmp_path):
    parties = Federation(tmp_path, "abcdefghij", {}, threshold=2 / 3, min_nodes=6, colluders=3)
    with pytest.raises(UsageError, match="at most 2 colluders"):
        parties.open(cohort=list("abcdefg"))
    with pytest.raises(PeerError, match="at most 2 colluders"):
        parties["g"].join(parties.forged("abcdefg"))
    with pytest.raises(DropoutError):
        two_lists(parties, "abcdefghij", "abc", "ghij", "def")
    assert [each.kind for each in parties["j"].log()] == ["upload", "signature", "shares"]


def test_one_restored_file_at_threshold_one_half_shows_another_nodes_update(tmp_path):
    parties = Federation(tmp_path, "abcde", threshold=0.5)
    np.testing.assert_allclose(two_lists(parties, "abcde", "a", "de", "bc"), update_of("e"))


def test_terms_with_one_colluder_withstand_a_restored_file(tmp_path):
    parties = Federation(tmp_path, "abcde", {}, threshold=0.5, colluders=1)
    with pytest.raises(PeerError, match="at most 0 colluders"):
        parties["e"].join(parties.forged("abcde"))
    with pytest.raises(DropoutError):
        two_lists(parties, "abcd", "a", "cd", "b")
    assert [each.kind for each in parties["d"].log()] == ["upload", "signature", "shares"]


def test_no_sum_leaves_one_honest_node_among_colluders(tmp_path):
    parties = Federation(tmp_path, "abcde", {}, colluders=2)
    with pytest.raises(PeerError, match="it needs 4"):
        parties["a"].join(parties.forged("abc"))
    assert parties.run(cohort="abcd").nodes == tuple("abcd")
