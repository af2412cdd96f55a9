"""The handshake, and the rounds under it: sum tags, and a patch with its proof."""

from dataclasses import replace

import handshake_model
import numpy as np
import patch_model
import round_model
from handshake_model import Handshake
from message_model import AGGREGATOR, bitmap, blob
from patch_model import Outcome
from round_model import SECOND_ASK, Round
from tag_model import PRIMES, WIDE
from word_model import Update

from .inputs import (
    NODE,
    STRANGER,
    Draws,
    bytes_for,
    declared,
    floats,
    moved,
    request_for,
    session_of,
)
from .schemes import MODULUS
from .sized import others_uploads
from .threshold import release, sign
from .vector_file import VectorFile

OFFER_ASK, OFFER, SEAL_ASK, SEAL_REPLY, OPEN_ASK, OPEN_REPLY = range(17, 23)


class Steps:
    """Adds the node's three steps of one handshake to a file."""

    def __init__(self, file, session, members, label="first"):
        label = f"{session.id.hex()} {label} handshake"
        draws = {node: Draws(f"{label} {node}") for node in members}
        self.model = Handshake(session, bytes_for(label, 32), draws)
        self._file, self._draws, self._others = file, draws[NODE].made, self.model.others(NODE)

    def ask(self, kind, parts):
        return self.model.message(kind, AGGREGATOR, b"".join(parts))

    def offer(self, name="the offer"):
        draws = {"private_half": self._draws["private_half"]}
        ask, reply = self.ask(OFFER_ASK, []), self.model.offers[NODE]
        self._file.step(name, "answer", ask=ask, draws=draws, reply=reply)

    def seal(self):
        model = self.model
        draws = {name: it for name, it in self._draws.items() if name != "private_half"}
        recipients = [
            {
                "position": other,
                "private_half": model.private[other],
                "info": model.info(NODE, other),
            }
            for other in self._others
        ]
        notes = {"transcript": model.transcript, "recipients": recipients}
        sealed = b"".join(model.sealed(NODE, other) for other in self._others)
        ask, reply = (
            self.ask(SEAL_ASK, model.offers.values()),
            model.message(SEAL_REPLY, NODE, sealed),
        )
        self._file.step("the seal", "answer", ask=ask, draws=draws, intermediate=notes, reply=reply)

    def open(self):
        model = self.model
        members = [
            {
                "position": member,
                "contribution": model.contributions[member],
                "drawn": model.drawn[member][NODE],
                "pair_secret": model.pair_secret(NODE, member),
            }
            for member in model.members
        ]
        notes = {"members": members, "group_key": model.group_key}
        check = handshake_model.key_check(model.transcript, model.group_key)
        ask = self.ask(OPEN_ASK, [model.sealed(other, NODE) for other in self._others])
        reply = model.message(OPEN_REPLY, NODE, model.transcript + check)
        self._file.step("the opening", "answer", ask=ask, intermediate=notes, reply=reply)

    def all(self):
        self.offer()
        self.seal()
        self.open()
        return self.model


def handshake():
    session = session_of("handshake", 3, 3, min_nodes=2)
    file = VectorFile("A handshake between two of three nodes, and a round under it.", session)
    steps, rival = Steps(file, session, (0, 1)), Steps(file, session, (0, 1), "another").model
    model = steps.model
    first, own = model.offers.values()

    def bad(name, reason, kind, *parts):
        file.bad_ask(name, reason, steps.ask(kind, parts))

    forged = STRANGER.signed(steps.ask(OFFER_ASK, [])[:-64])
    file.bad_ask("a forged offer ask", "The aggregator has not signed it.", forged)
    file.bad_ask(
        "a node's offer ask", "Only the aggregator asks.", model.message(OFFER_ASK, 0, b"")
    )
    bad("an offer ask with content", "It must be empty.", OFFER_ASK, b"\0")
    bad("a seal before an offer", "The node has made none for this id.", SEAL_ASK, first, own)
    steps.offer()
    steps.offer("the same offer ask again")

    bad(
        "a forged offer",
        "Its sender has not signed it.",
        SEAL_ASK,
        STRANGER.signed(first[:-64]),
        own,
    )
    bad("an offer with another id", "It is from another handshake.", SEAL_ASK, rival.offers[0], own)
    bad("offers out of order", "Positions must rise.", SEAL_ASK, own, first)
    bad("one offer", "The members are under min_nodes.", SEAL_ASK, own)
    third = model.message(OFFER, 2, rival.public(0))
    bad("offers without the node's", "Its own offer is missing.", SEAL_ASK, first, third)
    weak = model.message(OFFER, 0, model.public(0)[:-32] + bytes(32))
    bad("an offer of no valid key", "Its X25519 key is zero.", SEAL_ASK, weak, own)
    bad("an opening before a seal", "The node has not sealed.", OPEN_ASK, model.sealed(0, NODE))
    steps.seal()

    bad("a second seal", "The node has sealed for another transcript.", SEAL_ASK, own, third)
    bad("an empty opening", "A member's secrets are missing.", OPEN_ASK)
    reason = "Their signature is for another transcript."
    bad("secrets from another handshake", reason, OPEN_ASK, rival.sealed(0, NODE))
    damaged = model.sealed(0, NODE, model.ciphertext(0, NODE)[:-16] + bytes(16))
    bad(
        "secrets that do not decrypt", "They are signed, but their tag is wrong.", OPEN_ASK, damaged
    )
    steps.open()
    fixed_round(file, model)
    return file


def fixed_round(file, keys):
    """Add an upload in fixed words, and the check of that round's patch."""
    base = file.model("like", {"w": np.zeros(3, np.float32), "steps": np.array(0, np.int64)})
    own = Update(
        file.model("small", {"w": floats("own", (3,)), "steps": np.array(7, np.int64)}), 10
    )
    other = Update({"w": floats("other", (3,)), "steps": np.array(12, np.int64)}, 21)
    cohort = tuple(keys.members)
    request = request_for(
        keys.session, 3, 1, declared(base), None, cohort, transcript=keys.transcript
    )
    for name, reason, fields in [
        ("a request without a transcript", "Static keys are never used.", {"transcript": b""}),
        ("an unknown transcript", "The node lacks its keys.", {"transcript": bytes(32)}),
        ("a cohort beyond the members", "Position 2 is no member.", {"cohort": (0, 1, 2)}),
    ]:
        file.bad_request(name, reason, replace(request, **fields).message)

    round = Round(request, keys)
    uploads = [*others_uploads(round, {0: other}).values(), file.upload("fixed words", round, own)]
    verify(file, Outcome(request, cohort, round_model.added(uploads)), base)


def verify(file, outcome, base):
    result = file.model("mean", patch_model.applied(outcome.entries(), base))
    fields = {"counted": outcome.counted, "total_weight": outcome.first[0][0].numbers[2]}
    notes = {"summed_tags": outcome.first[1], "proof": outcome.proof()}
    inputs = {"patch": outcome.patch(), "base": base}
    file.step("the patch", "verify", **inputs, intermediate=notes, fields=fields, result=result)


def checked_sums():
    session = session_of("checked", 3, 3, min_nodes=2, threshold=(1, 2))
    about = "A sized round under a handshake, with a dropout, a second sum and a checked patch."
    file, counted = VectorFile(about, session), (1, 2)
    keys = Steps(file, session, (0, 1, 2)).all()
    base = {name: floats(name, (257,), "float16") for name in ("known", "outgrown", "frozen")}
    base |= {"exp_avg_sq": np.full(257, 2.0**-12, np.float32), "bias": floats("bias", (2,))}
    base = file.model("base", base | {"steps": np.array(7, np.int64), "tied": base["known"]})

    def update_of(node):
        moving = ("known", "outgrown", "bias")
        values = base | {name: moved(f"{name} at {node}", base[name], 0.01) for name in moving}
        values |= {
            "exp_avg_sq": np.float32([0.01] + [0] * 256),
            "steps": np.array(7 + node, np.int64),
        }
        values |= {"tied": values["known"], "aux/loss": np.array(0.3 * node)}
        return Update(values, 10 + node, base)

    updates = {node: update_of(node) for node in counted}
    own, ranges = updates[NODE], {"known": 0.5, "outgrown": 0.01, "frozen": 0.5, "exp_avg_sq": 0.5}
    file.model("update", own.values)
    tensors = declared(own.values, range=ranges, tie={"tied": 1}, weighted={"aux/loss": False})
    request = request_for(session, 3, 1, tensors, base, bits=8, transcript=keys.transcript)
    round = Round(request, keys)
    uploads = others_uploads(round, updates) | {NODE: file.upload("sum tags", round, own)}
    sign(file, round, counted)
    release(file, round, counted, uploads)

    first = round_model.added(uploads.values())
    second = round_model.second_sum_after(request, counted, first[0])
    bad_second_sums(file, round, second, first, own)
    replies = [
        file.second_sum("the second sum", round, second, first, own, uploads[NODE].sizes),
        round.second_reply(2, second, updates[2], uploads[2].sizes, Draws("reply of 2"), {}),
    ]
    # Rounding takes some of this variance a step below zero, so its flag is 1.
    outcome = Outcome(request, counted, first, round_model.added(replies), ("exp_avg_sq",))
    bad_patches(file, outcome, base)
    verify(file, outcome, base)
    return file


def with_number(summed, name, index, change):
    """A sum whose tags are as they were, and one of whose words is not."""
    vector, tags = summed
    words = next(words for words in vector if words.name == name)
    numbers = list(words.numbers)
    numbers[index] += change
    return [each._replace(numbers=numbers) if each is words else each for each in vector], tags


def bad_second_sums(file, round, second, first, update):
    def bad(name, reason, second, first):
        ask = round.ask(SECOND_ASK, NODE, round.second_ask(second, first))
        file.bad_ask(name, reason, ask, update)

    (index, range_), *_ = second.ranges.items()
    wider = second._replace(ranges={index: 2 * range_})
    bad("a range that the sizes do not give", "It is twice the scale.", wider, first)
    altered = with_number(first, "the sizes", index, 2**256)
    to_match = round_model.second_sum_after(round.request, second.counted, altered[0])
    bad("altered sizes", "The head does not match its tag.", to_match, altered)


def bad_patches(file, outcome, base):
    def bad(name, reason, patch):
        file.step(name, "verify", patch=patch, base=base, refused=reason)

    def changed(**fields):
        return outcome._replace(**fields).patch()

    first, digest, reason = outcome.first, outcome.request.base_digest, "Its part fails the check."
    bad("an altered narrow word", reason, changed(first=with_number(first, "known", 256, 1)))
    bad("an altered exact word", reason, changed(first=with_number(first, "bias", 0, 2**61 - 1)))
    bad("an altered aux var", reason, changed(first=with_number(first, "aux/loss", 0, 1)))
    bad("an altered weight", reason, changed(first=with_number(first, "the head", 2, 1)))
    altered = with_number(outcome.second, "outgrown", 0, 1)
    bad("an altered second sum", reason, changed(second=altered))
    claim = blob(outcome.request.message) + blob(bitmap(outcome.counted))
    proof = outcome.proof().replace(claim, claim[:-1] + bitmap((0, 1)))
    patch = patch_model.patch(digest, outcome.listed(), proof)
    bad("other nodes", "The head's tag lacks the pad of position 0.", patch)
    tag = (int.from_bytes(first[1][0], "little") + PRIMES[WIDE]).to_bytes(WIDE, "little")
    patch = changed(first=(first[0], [tag, *first[1][1:]]))
    bad("a tag plus its prime", "The head's tag is not below the prime.", patch)

    reason = "The list is not the one that the node works out."
    known, *others = outcome.listed()
    doubled = [known._replace(factor=2 * known.factor), *others]
    bad("another factor", reason, patch_model.patch(digest, doubled, outcome.proof()))
    bad("a variance without its flag", reason, changed(non_negative=()))
    bad("no proof", "It cannot be checked.", patch_model.patch(digest, outcome.listed()))


def joye_libert_tags():
    session = session_of("joye-libert tags", 2, 3, scheme="jl", modulus=MODULUS, min_nodes=2)
    file = VectorFile("Sum tags under Joye-Libert.", session)
    keys = Steps(file, session, (0, 1)).all()
    values = file.model("sized", {"w": floats("w", (257,), "float16"), "bias": floats("b", (3,))})
    tensors = declared(values, range={"w": 50.0})
    request = request_for(session, 3, 1, tensors, bits=8, transcript=keys.transcript)
    file.upload("sum tags after the ciphertexts", Round(request, keys), Update(values, 10))
    return file
