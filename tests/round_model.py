"""A round's masked and sealed messages, from the format pages. It uses no secagg.

`draws` and `notes` are as in `word_model.py`.
"""

import math
import struct
from fractions import Fraction
from typing import NamedTuple

import handshake_model
import jl_model
import lattice_model
import reference
import size_model
import tag_model
import word_model
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from message_model import (
    AGGREGATOR,
    CHUNK_BYTES,
    Request,
    bitmap,
    blob,
    graph_of,
    pieces,
    prefix,
    sha256,
    u32,
)
from tag_model import NARROW, PRIMES, WIDE
from word_model import Words

UPLOAD, SEALED_SHARES, SURVIVOR_LIST = prefix(6, 1), prefix(12, 1), prefix(11, 1)
SIGNATURE_ASK, SIGNATURE_REPLY, SHARES_ASK, SHARES_REPLY = (prefix(k, 1) for k in range(7, 11))
SECOND_ASK, SECOND_REPLY = prefix(13, 2), prefix(14, 2)


class Sent(NamedTuple):
    """An upload or a second-sum reply, and what went into it."""

    message: bytes
    vector: list[Words]
    tags: list[int]
    sizes: dict[str, int]
    shares: dict[int, bytes]  # by holder
    sealed_shares: dict[int, bytes]


class SecondSum(NamedTuple):
    counted: tuple[int, ...]
    ranges: dict[int, float]  # by the index among the tensors with a size

    @property
    def terms(self):
        entries = (struct.pack("<Id", *entry) for entry in self.ranges.items())
        return blob(bitmap(self.counted)) + b"".join(entries)

    def digest(self, request):
        return sha256(SECOND_ASK + request.digest + self.terms)

    def tensors(self, request):
        sized = word_model.with_a_size(request)
        return [sized[index]._replace(range=range_) for index, range_ in self.ranges.items()]


def slack_of(session, nodes):
    if session.scheme != "lattice":
        return 0
    return math.ceil(Fraction(nodes + 1, 2) + Fraction(nodes, 2000))


def parts_of(vector):
    """The pieces of a plain vector that share a sum tag, each with the size of that tag."""
    head = [each for each in vector if each.name in ("the head", "the sizes")]
    exact = [each for each in vector[len(head) :] if not each.is_narrow]
    aux = [each for each in exact if each.name.startswith("aux/")]
    wide = [head, [each for each in exact if each not in aux], aux]
    narrow = [[each] for each in vector if each.is_narrow]
    return [(part, WIDE) for part in wide if part] + [(part, NARROW) for part in narrow]


def added(messages):
    """Return the sum's vector, and each part's summed tag as a node gets it."""
    vector = []
    for alike in zip(*(each.vector for each in messages), strict=True):
        columns = zip(*(words.numbers for words in alike), strict=True)
        vector.append(alike[0]._replace(numbers=list(map(sum, columns))))
    tags = map(sum, zip(*(each.tags for each in messages), strict=True))
    sizes = [size for _, size in parts_of(vector)]
    pairs = zip(tags, sizes, strict=False)  # there may be no tags
    return vector, [(tag % PRIMES[size]).to_bytes(size, "little") for tag, size in pairs]


def scales_in(vector):
    return [size_model.scale_of(size) for size in vector[1].numbers]


def second_sum_after(request, counted, vector):
    """What the sizes in a first sum call for."""
    n, ranges = len(request.cohort), {}
    tensors = zip(word_model.with_a_size(request), scales_in(vector), strict=True)
    has_exact_words = {each.name for each in vector if not each.is_narrow}
    for index, (tensor, scale) in enumerate(tensors):
        step = word_model.step_of(request, tensor, n, request.slack)
        is_stale = request.version >= 3 and 0 < scale < min(tensor.range / 32, 32 * n * step)
        if tensor.name not in has_exact_words and (scale > tensor.range or is_stale):
            ranges[index] = scale
    return SecondSum(counted, ranges)


def pairs_of(vector):
    return [(words.width, number) for words in vector for number in words.numbers]


def numbers_from(seed, width, count, bits):
    """Secret numbers of `bits` bits, in place of many random bytes."""
    draws = pieces(reference.stream(seed, width * count), width)
    return [int.from_bytes(draw, "little") % 2**bits for draw in draws]


def digits(words):
    return lattice_model.fold(words.to_bytes(), words.width)


def lattice_payload(vector, masks, digest, draws):
    under_masks = pairs_of(each for each in vector if not each.is_narrow)
    coefficients = [x for each in vector if each.is_narrow for x in digits(each)]
    if not coefficients:
        return reference.masked(under_masks, masks)
    secret = numbers_from(draws("lattice_secret_seed", 32), 16, lattice_model.DEGREE, 111)
    errors = draws("lattice_error_seed", 32)
    pad = lattice_model.pad(lattice_model.to_bytes(secret, 16), digest, errors, len(coefficients))
    padded = lattice_model.to_bytes(map(sum, zip(coefficients, pad, strict=True)), 4)
    return reference.masked(under_masks + [(16, word) for word in secret], masks) + padded


def jl_payload(vector, masks, digest, modulus, draws, notes):
    head, size = parts_of(vector)[0][0], jl_model.number_bytes(modulus)
    exact = [each for each in vector[len(head) :] if not each.is_narrow]
    plaintexts = []
    for width in (16, 8, 4):
        run = [number for each in exact if each.width == width for number in each.numbers]
        plaintexts += jl_model.pack(modulus, run, 8 * width)
    narrow = []
    for words in (each for each in vector if each.is_narrow):
        signed = tag_model.integers(lattice_model.to_bytes(digits(words), 4), 4)
        narrow += [(x, words.is_random) for x in jl_model.pack(modulus, signed, 32)]
    if narrow:
        width = size + 16
        stream = reference.stream(draws("jl_plaintext_seed", 32), width * len(narrow))
        for (x, is_random), draw in zip(narrow, jl_model.from_bytes(stream, width), strict=True):
            plaintexts.append(draw % modulus if is_random else x)
    notes["plaintexts"] = jl_model.to_bytes(plaintexts, size)

    width, bits = jl_model.key_bytes(modulus), 2 * modulus.bit_length() + 128
    keys = numbers_from(draws("jl_key_seed", 32), width, min(128, len(plaintexts)), bits)
    ciphertexts = jl_model.encrypt(modulus, b"round" + digest, plaintexts, keys)
    masked = reference.masked(pairs_of(head) + [(width, key) for key in keys], masks)
    return masked + jl_model.to_bytes(ciphertexts, 2 * size)


class Round(NamedTuple):
    """`handshake` is a `handshake_model.Handshake`, if the session has one."""

    request: Request
    handshake: handshake_model.Handshake | None = None

    @property
    def session(self):
        return self.request.session

    def graph(self, node):
        return graph_of(self.session, self.request.cohort, node)

    def secret(self, a, b):
        if self.handshake and AGGREGATOR not in (a, b):
            return self.handshake.pair_secret(a, b)
        return self.session.party(a).static_secret(self.session.party(b))

    def key(self, label, a, b, digest=None):
        salt = digest or self.request.digest
        return handshake_model.round_key(self.secret(a, b), salt, label, a, b)

    def pair_masks(self, node, peers, digest, notes):
        """Return a (seed, subtract) for each peer, and then for the aggregator if it has one."""
        masks = []
        for peer in peers if self.session.scheme == "lom" else [*peers, AGGREGATOR]:
            masks.append((self.key(b"secagg mask", *sorted((node, peer)), digest), peer < node))
            facts = {"peer": peer, "secret": self.secret(node, peer), "seed": masks[-1][0]}
            notes.setdefault("pairs", []).append(facts | {"subtract": peer < node})
        return masks

    def upload(self, node, update, draws, notes):
        request, graph, sizes = self.request, self.graph(node), {}
        notes["request_digest"] = request.digest
        if request.is_fixed:
            vector = word_model.fixed_vector(request, update)
        elif request.noise:
            vector = word_model.noisy_vector(request, update, draws, notes)
        else:
            sizes = word_model.sizes_of(request, update, draws, notes)
            vector = word_model.sized_vector(request, update, sizes, draws, notes)

        masks = self.pair_masks(node, graph.neighbours, request.digest, notes)
        shares, sealed = {}, {}
        if graph.holders:
            seeds = [draws("self_seed", 32), *(seed for seed, _ in masks[: len(graph.neighbours)])]
            shares, sealed = self._shares(node, b"".join(seeds), draws, notes)
            masks.append((seeds[0], False))
        nodes = len(request.cohort)
        payload, tags = self._payload(node, nodes, vector, masks, request.digest, draws, notes)
        body = payload + b"".join(sealed.values())
        message = self._with_tags(UPLOAD, node, body, request.digest, draws, notes)
        return Sent(message, vector, tags, sizes, shares, sealed)

    def second_reply(self, node, second, update, sizes, draws, notes):
        request, nodes = self.request, len(second.counted)
        digest = notes["second_digest"] = second.digest(request)
        asked = second.tensors(request), nodes, slack_of(self.session, nodes)
        start = [word_model.head(update.weight)]
        vector = word_model.sized_words(request, start, *asked, update, sizes, draws, notes)
        peers = [peer for peer in self.graph(node).neighbours if peer in second.counted]
        masks = self.pair_masks(node, peers, digest, notes)
        payload, tags = self._payload(node, nodes, vector, masks, digest, draws, notes)
        message = self._with_tags(SECOND_REPLY, node, payload, digest, draws, notes)
        return Sent(message, vector, tags, {}, {}, {})

    def _shares(self, node, secret, draws, notes):
        _, holders, t = self.graph(node)
        rows = pieces(draws("share_coefficients", len(secret) * (t - 1)), len(secret))
        nonces = pieces(draws("share_nonces", 12 * len(holders)), 12)
        shares, sealed, notes["t"], notes["shares"] = {}, {}, t, []
        for point, (holder, nonce) in enumerate(zip(holders, nonces, strict=True), start=1):
            shares[holder] = reference.shamir_share([secret, *rows], point)
            key = self.key(SEALED_SHARES, node, holder)
            sealed[holder] = nonce + AESGCM(key).encrypt(nonce, shares[holder], None)
            notes["shares"].append({"holder": holder, "key": key, "share": shares[holder]})
        return shares, sealed

    def _payload(self, node, nodes, vector, masks, digest, draws, notes):
        """Return it, and the plain sum tags in it."""
        notes["plain_vector"] = [
            {"of": each.name, "word_bytes": each.width, "words": each.to_bytes()}
            for each in vector
            if each.numbers
        ]
        if self.session.scheme == "jl":
            payload = jl_payload(vector, masks, digest, self.session.modulus, draws, notes)
        elif self.session.scheme == "lattice":
            payload = lattice_payload(vector, masks, digest, draws)
        else:
            payload = reference.masked(pairs_of(vector), masks)
        if not self.session.has_sum_tags:
            return payload, []

        key = notes["tag_key"] = handshake_model.tag_key(self.handshake.group_key, digest)
        tags = notes["sum_tags"] = []
        for number, (part, size) in enumerate(parts_of(vector)):
            words, seed = [word for _, word in pairs_of(part)], draws("tag_seed", 32)
            tags.append(
                tag_model.tag(key, number, size, words, node, nodes, seed, part[0].is_random)
            )
        numbers = [(len(tag), int.from_bytes(tag, "little")) for tag in tags]
        # A first word as long as the payload stands for the streams' bytes that it has used.
        masked = reference.masked([(len(payload), 0), *numbers, (16, 0)], masks)
        return payload + masked[len(payload) :], [tag for _, tag in numbers]

    def _with_tags(self, start, node, body, digest, draws, notes):
        nonce = draws("nonce", 12)
        key = notes["message_key"] = self.key(start, node, AGGREGATOR, digest)
        message = self.request.header(start, node, nonce) + body
        for index, chunk in enumerate(pieces(message, CHUNK_BYTES)):
            own_nonce = (int.from_bytes(nonce, "big") ^ index).to_bytes(12, "big")
            message += AESGCM(key).encrypt(own_nonce, b"", chunk)
        return message

    def ask(self, start, node, content):
        nonce = sha256(start + content)[:12]
        header = self.request.header(start, node, nonce)
        return header + AESGCM(self.key(start, AGGREGATOR, node)).encrypt(nonce, content, header)

    def reply(self, start, node, content, draws, notes):
        nonce, key = draws("nonce", 12), self.key(start, node, AGGREGATOR)
        notes |= {"message_key": key, "reply_content": content}
        header = self.request.header(start, node, nonce)
        return header + AESGCM(key).encrypt(nonce, content, header)

    def signature(self, node, survivors):
        statement = SURVIVOR_LIST + self.request.digest + bitmap(survivors)
        return self.session.nodes[node].sign(statement)

    def owners(self, node, survivors):
        return [holder for holder in self.graph(node).holders if holder in survivors]

    def shares_ask(self, node, survivors, signatures, uploads):
        """The content. `signatures` are (signer, signature) pairs, and `uploads` are by node."""
        content = blob(bitmap(survivors)) + u32(len(signatures))
        content += b"".join(u32(signer) + signature for signer, signature in signatures)
        owners = self.owners(node, survivors)
        return content + b"".join(uploads[owner].sealed_shares[node] for owner in owners)

    def released_shares(self, node, survivors, uploads):
        released = b""
        for owner in self.owners(node, survivors):
            of_self_seed, *of_pairs = pieces(uploads[owner].shares[node], 32)
            pairs = zip(self.graph(owner).neighbours, of_pairs, strict=True)
            released += of_self_seed + b"".join(it for peer, it in pairs if peer not in survivors)
        return released

    def second_ask(self, second, first_sum):
        """The content. `first_sum` is from `added`."""
        vector, tags = first_sum
        head = vector[0].to_bytes() + vector[1].to_bytes() + tags[0] if tags else b""
        return blob(self.request.message) + head + second.terms
