"""Shares, and the asks and replies that follow a dropout."""

from dataclasses import replace

import numpy as np
import round_model
from message_model import bitmap
from round_model import SECOND_ASK, SHARES_ASK, SHARES_REPLY, SIGNATURE_ASK, SIGNATURE_REPLY, Round
from word_model import Update

from .inputs import NODE, declared, floats, request_for, session_of
from .sized import others_uploads
from .vector_file import VectorFile


def signatures_of(round, signers, survivors):
    return [(signer, round.signature(signer, survivors)) for signer in signers]


def sign(file, round, survivors):
    ask, reply = (
        (SIGNATURE_ASK, bitmap(survivors)),
        (SIGNATURE_REPLY, round.signature(NODE, survivors)),
    )
    return file.follow_up("the signature", round, ask, reply)


def release(file, round, survivors, uploads):
    signers = round.owners(NODE, survivors)[: round.graph(NODE).t]
    ask = round.shares_ask(NODE, survivors, signatures_of(round, signers, survivors), uploads)
    shares = round.released_shares(NODE, survivors, uploads)
    return file.follow_up("the shares", round, (SHARES_ASK, ask), (SHARES_REPLY, shares))


def start_round(file, session):
    """Add a small upload. Return the round, and the uploads of all nodes."""
    update = Update(file.model("small", {"w": np.float32([1.5, -0.25, 3])}), 10)
    round = Round(request_for(session, 1, 1, declared(update.values)))
    uploads = others_uploads(round, dict.fromkeys(round.request.cohort, update))
    return round, uploads | {NODE: file.upload("an upload with shares", round, update)}


def threshold():
    session = session_of("threshold", 4, threshold=(1, 2))
    file = VectorFile("Rounds with a threshold, from which a node drops out.", session)
    round, uploads = start_round(file, session)
    survivors = (0, 1, 3)
    signatures = signatures_of(round, survivors, survivors)

    def bad_list(name, reason, listed, round=round):
        file.bad_ask(name, reason, round.ask(SIGNATURE_ASK, NODE, bitmap(listed)))

    def bad_shares(name, reason, signatures=signatures, listed=survivors, uploads=uploads, end=b""):
        content = round.shares_ask(NODE, listed, signatures, uploads) + end
        file.bad_ask(name, reason, round.ask(SHARES_ASK, NODE, content))

    ask = round.ask(SIGNATURE_ASK, NODE, bitmap(survivors))
    file.bad_ask("a forged ask", "Its tag is wrong.", ask[:-16] + bytes(16))
    stray = round.ask(SIGNATURE_ASK, 0, bitmap(survivors))
    file.bad_ask("an ask for another node", "The header names position 0.", stray)
    other = Round(replace(round.request, round=2))
    bad_list("a list for no upload", "The node sent none for this request.", survivors, other)
    bad_list("a list without the node", "The node is not in it.", (0, 2, 3))
    bad_list("a list of two", "The fewest survivors are 3.", (0, 1))
    bad_list("a list beyond the cohort", "Position 4 is not in the cohort.", (0, 1, 4))
    bad_shares("shares before a signature", "The node has signed no list.")

    reply = sign(file, round, survivors)
    file.step("the same list again", "answer", ask=ask, reply=reply)
    rival = (0, 1, 2)
    bad_list("a second list", "The node has signed another.", rival)
    reason = "The node has signed another list."
    bad_shares("shares for a second list", reason, signatures_of(round, rival, rival), rival)
    bad_shares("two signatures", "t is 3.", signatures[:2])
    bad_shares(
        "a signer twice", "Only two different nodes have signed.", [*signatures[:2], signatures[0]]
    )
    dropped = signatures_of(round, (0, 1, 2), survivors)
    bad_shares("a dropout's signature", "Position 2 is no survivor.", dropped)
    mixed = [*signatures[:2], (3, round.signature(3, round.request.cohort))]
    bad_shares("a signature on another list", "The last signature is not valid.", mixed)
    misdirected = uploads[3]._replace(sealed_shares={NODE: uploads[3].sealed_shares[0]})
    reason = "The last owner sealed them for position 0."
    bad_shares("another holder's shares", reason, uploads=uploads | {3: misdirected})
    bad_shares("shares with a spare byte", "A byte is left over.", end=b"\0")
    release(file, round, survivors, uploads)

    second_sum_of_survivors(file, session, survivors)
    return file


def second_sum_of_survivors(file, session, survivors):
    update = Update(file.model("sized", {"w": floats("w", (257,), "float16")}), 10)
    round = Round(request_for(session, 2, 2, declared(update.values), bits=8))
    own = file.upload("a sized upload with shares", round, update)
    first = round_model.added([own] * len(survivors))
    second = round_model.second_sum_after(round.request, survivors, first[0])

    content = round.second_ask(second._replace(counted=(0, 2, 3)), first)
    ask = round.ask(SECOND_ASK, NODE, content)
    file.bad_ask("a second sum without the node", "The node is not in it.", ask, update)
    file.second_sum("a second sum of the survivors", round, second, first, update, own.sizes)
    ask = round.ask(SIGNATURE_ASK, NODE, bitmap((0, 1, 2)))
    file.bad_ask("a list after a second sum", "The node is bound to that sum's list.", ask)


def sparse_graph():
    session = session_of("sparse", 10, 2, min_nodes=8, corrupt=(1, 10), dropping=(1, 10))
    file = VectorFile("A round on a sparse graph, from which a neighbour drops out.", session)
    round, uploads = start_round(file, session)
    dropout, *neighbours = round.graph(NODE).neighbours
    survivors = tuple(node for node in round.request.cohort if node != dropout)
    sign(file, round, survivors)

    far = next(node for node in survivors if node not in (NODE, *neighbours))
    signatures = signatures_of(round, sorted((neighbours[0], far)), survivors)
    ask = round.ask(SHARES_ASK, NODE, round.shares_ask(NODE, survivors, signatures, uploads))
    file.bad_ask("a far node's signature", "That survivor is not one of the node's owners.", ask)
    release(file, round, survivors, uploads)
    return file
