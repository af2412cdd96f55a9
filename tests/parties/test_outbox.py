"""A repeated message gets the same reply, and nothing is paid for twice or computed again."""

import errno
import fcntl
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from own_loop import Federation, shift, shifted

from secagg import DropoutError, Noise, noise_multiplier
from secagg._base.files import locked
from secagg._codec.kinds import Kind
from secagg._parties import envelope, run_files
from secagg._parties.steps import NoReply

MODEL = {"w": np.zeros(300, np.float32)}
ONE_ROUND = {"budget": {"epsilon": 1, "delta": 1e-5, "unit": "site"}}
NOISE = Noise(noise_multiplier(epsilon=0.9, delta=1e-5, rounds=1), 1.0)


def request_for_a(federation, **options):
    """A round's request, which no site has seen yet."""

    def exchange(messages):
        if "task" in envelope.from_bytes(Kind.SERVER_MESSAGE, messages["a"]):
            found.append(messages["a"])
            return []
        return federation.exchange(messages)

    found = []
    with pytest.raises(DropoutError):
        federation.server(exchange, **options).round(MODEL)
    return found[0]


def read(reply):
    return envelope.from_bytes(Kind.SITE_REPLY, reply)


def replies_of(federation):
    return list(federation.own("a").state.rglob("*.reply"))


def test_a_transport_may_send_every_message_twice(tmp_path):
    def twice(messages):
        for name, message in messages.items():
            first, second = (federation.handle(name, message) for _ in range(2))
            assert first == second or read(first)["step"] == b"hello"
            yield name, second

    federation = Federation(tmp_path, threshold=2 / 3)
    federation.train = shift
    mean = federation.server(twice, bits=16).round(MODEL).mean
    np.testing.assert_allclose(mean["w"], shifted("abc"), atol=1e-3)
    assert federation.trained == list("abc")


def test_a_repeat_is_free_even_when_the_budget_is_used_up(tmp_path):
    federation = Federation(tmp_path, rules=ONE_ROUND)
    request = request_for_a(federation, noise=NOISE)
    first = federation.handle("a", request)
    assert federation.handle("a", request) == first
    assert "upload" in read(first)
    assert len(federation.own("a").rules.budget.entries()) == len(federation.own("a").log()) == 1


def test_two_copies_that_arrive_together_are_trained_and_paid_for_once(tmp_path):
    def train(name, model, config):
        time.sleep(0.3)  # Long enough for the other copy to be admitted, were it let in.
        return model, 1

    federation = Federation(tmp_path, rules=ONE_ROUND)
    request, federation.train = request_for_a(federation, noise=NOISE), train
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(federation.handle, "aa", [request, request])
    assert first == second
    own = federation.own("a")
    assert (federation.trained, len(own.rules.budget.entries()), own.failures) == (["a"], 1, 0)


def test_late_requests_leave_a_later_rounds_files_alone(tmp_path):
    def exchange(messages):
        for name, message in messages.items():
            is_request = "task" in envelope.from_bytes(Kind.SERVER_MESSAGE, message)
            if is_request and name == "a" and len(late) < 2:
                late.append(message)
                continue
            yield name, federation.handle(name, message)
            if is_request and name == "a":
                for each in late:
                    federation.handle(name, each)

    federation, late = Federation(tmp_path), []
    federation.train, server = shift, federation.server(exchange, bits=16)
    for _ in range(2):
        with pytest.raises(DropoutError):
            server.round(MODEL)
    np.testing.assert_allclose(server.round(MODEL).mean["w"], shifted("abc"), atol=1e-3)


def test_a_worker_that_was_forked_while_a_run_was_locked_does_not_keep_the_lock(tmp_path):
    path = tmp_path / "run.lock"
    with locked(path):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which raises if it is held
        assert worker.is_alive()
    finally:
        worker.kill()
        worker.join()


def test_a_repeated_failure_counts_once(tmp_path):
    federation = Federation(tmp_path)
    request = request_for_a(federation)
    federation.train = lambda *arguments: 1 / 0
    assert federation.handle("a", request) == federation.handle("a", request)
    assert (federation.trained, federation.own("a").failures) == (["a"], 1)


def test_a_reply_that_cannot_be_written_spends_nothing(tmp_path, monkeypatch):
    def full(draft, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    federation = Federation(tmp_path, rules=ONE_ROUND)
    request = request_for_a(federation, noise=NOISE)
    with monkeypatch.context() as patch:
        patch.setattr("secagg._parties.responder._write", full)
        assert isinstance(read(federation.handle("a", request)), NoReply)
    assert federation.own("a").rules.budget.spent == 0
    assert "upload" in read(federation.handle("a", request))


def test_a_round_that_was_spent_without_its_reply_is_never_computed_again(tmp_path, monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    def train(name, model, config):
        patch.setattr("secagg._base.posix.take_free_name", killed)  # the reply's rename
        return model, 1

    federation = Federation(tmp_path)
    request = request_for_a(federation)
    with monkeypatch.context() as patch:
        federation.train = train
        with pytest.raises(KeyboardInterrupt):
            federation.handle("a", request)
    refusal = read(federation.handle("a", request))
    assert ("never sends a second" in refusal.reason, refusal.for_good) == (True, False)
    assert (federation.trained, replies_of(federation)) == (["a"], [])


def test_a_refusal_is_not_stored(tmp_path):
    federation = Federation(tmp_path)
    request = request_for_a(federation, noise=NOISE)
    assert read(federation.handle("a", request)).for_good
    federation.own("a").configure(sums=["noise"])
    assert "upload" in read(federation.handle("a", request))


def test_the_outbox_empties_as_runs_move_on_and_end(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    federation.train, server = shift, federation.server(bits=16)
    for _ in range(4):
        server.round(MODEL)
    state = federation.own("a").state
    assert len(replies_of(federation)) == len([*state.glob("*.update")]) == 1
    monkeypatch.setattr(run_files, "KEEP_SECONDS", -1)
    federation.server().round(MODEL)
    assert (len(replies_of(federation)), [*state.glob("*.update")]) == (1, [])
