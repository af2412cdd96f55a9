import pytest
import torch
from digits_plan import Digits, digits

from secagg import DropoutError, UsageError, drive
from secagg.training import Executor, NodeLearner, ReturnCode

SCORE = {"score": torch.zeros(2, dtype=torch.float64)}
SUMS = {
    "doubled": lambda update: {n: 2 * t - update.previous[n] for n, t in update.parameters.items()},
    "score": lambda update: {
        "score": update.received["unit"] * update.metrics["local/accuracy"],
    },
}
ARGS = {"validation_ratio": 0.2}


@pytest.mark.parametrize(("secure", "bits"), [(False, None), (True, None), (True, 16)])
def test_any_process_sums_a_function_of_the_kept_update(sites, secure, bits):
    federation = sites(policy="allowed", sums=SUMS)
    request = federation.request(args=ARGS, upload_update=False, model_args={"width": 20})
    collector = federation.open(request, secure=secure, bits=bits)
    assert federation.drive(collector).parameters == {}
    records = [node.last_round for node in federation.nodes.values()]

    doubled = federation.drive(collector.open_sum("doubled", bits=bits), restart=True)
    for name, tensor in doubled.mean.items():
        mean = sum(r.parameters[name] * r.samples for r in records) / doubled.total_weight
        torch.testing.assert_close(tensor, 2 * mean - request.parameters[name], rtol=0, atol=1e-4)

    unit = torch.tensor([1.0, -1.0], dtype=torch.float64)
    scores = collector.open_sum("score", like=SCORE, send={"unit": unit}, weighted=False)
    own = sum(r.metrics["local/accuracy"] for r in records)
    torch.testing.assert_close(federation.drive(scores, restart=True).sum["score"], unit * own)


def test_the_update_is_on_disk_until_the_round_ends(sites):
    federation = sites(sums=SUMS)

    def kept():
        return list((federation.folder / "a").glob("*.kept"))

    collector = federation.open(federation.request())
    federation.drive(collector)
    assert [path.stat().st_mode & 0o777 for path in kept()] == [0o600]
    federation.a.handle(sites().open(federation.request(2)).pending_messages()["a"])
    assert kept()  # A stranger's request ends nothing.
    federation.round(federation.request(train=False))
    assert not kept()
    with pytest.raises(DropoutError, match="keeps no update"):
        federation.drive(collector.open_sum("doubled"))
    federation.round(federation.request(2))
    federation.a.end_round()
    assert not kept()


def test_a_sum_that_cannot_be_made_says_why(sites):
    federation = sites(sums={**SUMS, "crash": lambda update: {}["patient 4711"]})
    collector = federation.open(federation.request())
    with pytest.raises(UsageError, match="finish that one first"):
        collector.open_sum("doubled")
    federation.drive(collector)
    for name, options, why in [
        ("absent", {}, "no function named 'absent'"),
        ("doubled", {"like": SCORE}, "does not match like="),
        ("crash", {}, "the node's log"),
    ]:
        later = collector.open_sum(name, **options)
        with pytest.raises(DropoutError, match=why) as raised:
            federation.drive(later)
        assert "4711" not in str(raised.value)
        assert set(later.failures) == set("abc")
    assert isinstance(federation.a.last_round.error, KeyError)


@pytest.mark.parametrize("secure", [True, False])
def test_plain_and_secure_rounds_have_one_quorum(sites, secure):
    quorum = {"threshold": 0.7, "min_nodes": 3}
    federation = sites(data=digits(dict.fromkeys("abcde", 8)), session=quorum, policy="allowed")
    collector = federation.open(federation.request(), secure=secure, **({} if secure else quorum))
    with pytest.raises(DropoutError, match="4 are needed"):
        federation.drive(collector, silent="de")
    assert federation.drive(collector, silent="e").nodes == tuple("abcd")


def test_one_task_of_the_executor_serves_a_whole_round(sites):
    federation = sites(Digits, session={"threshold": 0.5}, sums=SUMS)
    executors = {name: Executor(NodeLearner(node)) for name, node in federation.nodes.items()}

    def exchange(messages):
        for name, message in messages.items():
            done = executors[name].execute("handle", message)
            assert done.code is ReturnCode.OK
            yield name, done.payload

    collector = federation.open(federation.request(), bits=16)
    assert drive(collector, exchange).samples == 225
    assert drive(collector.open_sum("doubled"), exchange).total_weight == 225
    assert executors["a"].execute("handle", b"junk").code is ReturnCode.BAD_REQUEST
