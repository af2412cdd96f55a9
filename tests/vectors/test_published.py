"""The published vectors are what the slow models make, and what the product reads and writes.

The product has no option that fixes its randomness, so `fix_randomness` replaces its sources.
"""

import hashlib
import io
import itertools
import json
import math
import subprocess
import sys
from fractions import Fraction
from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace

import handshake_model
import jl_model
import numpy as np
import pytest
import reference
from change_model import numpy_dtype
from message_model import Party, pieces
from round_model import numbers_from
from vectors.causes import CAUSES

import secagg
from secagg._native import changes, noise, shamir, sizes
from secagg._native.lattice import SECRET, Pad
from secagg._native.sum_tags import TagHash
from secagg._protocol import hybrid

TESTS = Path(__file__).parent.parent
FOLDER = TESTS.parent / "docs/reference/vectors"
FILES = sorted(FOLDER.glob("*.json"))
READERS = {
    "read identity": secagg.Identity,
    "read public identity": secagg.PublicIdentity,
    "read session": secagg.Session,
    "read terms": secagg.Terms,
}
SEALED_BYTES, FRAME_START = 1264, 76


def read(path):
    return json.loads(path.read_text("utf-8"))


def test_the_files_are_what_the_script_makes(tmp_path):
    subprocess.run([sys.executable, TESTS / "make_vectors.py", tmp_path], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [path.name for path in FILES]
    stale = [path.name for path in FILES if read(path) != read(tmp_path / path.name)]
    assert stale == [], "run: python tests/make_vectors.py docs/reference/vectors"


def test_each_bad_input_has_a_cause_of_its_own():
    names = [step["name"] for path in FILES for step in read(path)["steps"] if "refused" in step]
    assert sorted(names) == sorted(CAUSES)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_product_takes_each_step(path, tmp_path, monkeypatch):
    content = read(path)
    player = Player(content, tmp_path)
    for step in content["steps"]:
        print(step["name"])  # shown if it fails
        if "refused" in step:
            error, words = CAUSES[step["name"]]
            with pytest.raises(error) as raised:
                player.take(step)
            assert words in str(raised.value)
            continue
        with monkeypatch.context() as patched:
            draws = {name: bytes.fromhex(it) for name, it in step.get("draws", {}).items()}
            fix_randomness(patched, draws)
            outcome = player.take(step)
        player.compare(step, outcome)


class Player:
    """Takes a file's steps through the public interface."""

    def __init__(self, content, folder):
        self._content = content
        if "session" in content:
            session = secagg.Session.from_bytes(bytes.fromhex(content["session"]))
            identity = secagg.Identity.from_bytes(bytes.fromhex(content["identity"]))
            self._node = secagg.Node.create(folder / "node", session, identity)

    def take(self, step):
        action, base = step["action"], self._model(step.get("base"))
        values, aux = split_aux(self._model(step.get("values")))
        if action in READERS:
            return READERS[action].from_bytes(bytes.fromhex(step["bytes"]))
        if action == "apply":
            return secagg.apply_patch(bytes.fromhex(step["patch"]), base=base)
        if action == "verify":
            return self._node.verify(bytes.fromhex(step["patch"]), base=base)
        if action == "answer":
            return self._node.answer(bytes.fromhex(step["ask"]), values=values, aux=aux, base=base)
        request, model = bytes.fromhex(step["request"]), self._model(step.get("model"))
        joined = self._node.join(request, model=model, base=base)
        return (
            joined if action == "join" else joined.protect(values, weight=step["weight"], aux=aux)
        )

    def compare(self, step, outcome):
        if step["action"] in READERS:
            assert fields_of(outcome) == step["fields"]
        elif step["action"] == "apply":
            assert bits_of(outcome) == bits_of(self._model(step["result"]))
        elif step["action"] == "verify":
            mean, aux = split_aux(self._model(step["result"]))
            assert bits_of(outcome.mean) == bits_of(mean)
            assert bits_of(outcome.aux or {}) == bits_of(aux or {})
            names = [node["name"] for node in self._content["nodes"]]
            counted = [names.index(name) for name in outcome.nodes]
            assert {"counted": counted, "total_weight": outcome.total_weight} == step["fields"]
        elif "recipients" in step.get("intermediate", {}):
            assert self._unsealed(step, outcome) == self._unsealed(
                step, bytes.fromhex(step["reply"])
            )
        elif isinstance(step["reply"], str):
            assert outcome.hex() == step["reply"]
        else:
            ends = {"first": outcome[:512].hex(), "last": outcome[-128:].hex()}
            digest = hashlib.sha256(outcome).hexdigest()
            assert {"bytes": len(outcome), "sha256": digest, **ends} == step["reply"]

    def _model(self, name):
        if name is None:
            return None
        return {tensor: array_of(it) for tensor, it in self._content["models"][name].items()}

    def _unsealed(self, step, reply):
        """All of a seal reply that does not depend on HPKE's randomness, once it is checked."""
        own = self._content["nodes"][self._content["position"]]
        signer = Party(own["name"], bytes.fromhex(own["ed25519_seed"]), b"")
        assert reply == signer.signed(reply[:-64])
        found, sealed = [reply[:FRAME_START]], pieces(reply[FRAME_START:-64], SEALED_BYTES)
        for recipient, each in zip(step["intermediate"]["recipients"], sealed, strict=True):
            private, info = (bytes.fromhex(recipient[key]) for key in ("private_half", "info"))
            assert info + each == signer.signed(info + each[:-64])
            found.append(handshake_model.decrypt(private, each[:-64], info))
        return found


def array_of(tensor):
    values = np.frombuffer(bytes.fromhex(tensor["values"]), numpy_dtype(tensor["dtype"]))
    return np.resize(values, math.prod(tensor["shape"])).reshape(tensor["shape"])


def split_aux(model):
    if model is None:
        return None, None
    aux = {name.removeprefix("aux/"): it for name, it in model.items() if name.startswith("aux/")}
    return {name: it for name, it in model.items() if not name.startswith("aux/")}, aux or None


def bits_of(model):
    return {name: (it.dtype, it.shape, it.tobytes()) for name, it in model.items()}


def fields_of(parsed):
    if isinstance(parsed, secagg.Identity):
        parsed = parsed.public
    if isinstance(parsed, secagg.PublicIdentity):
        return {"name": parsed.name, "fingerprint": parsed.fingerprint}

    def fraction(value):
        return value and list(Fraction(value).limit_denominator(100).as_integer_ratio())

    names, sparse = [node.name for node in parsed.nodes], parsed.sparse
    group_of = {name: number for number, group in enumerate(parsed.groups) for name in group}
    fields = {
        "scheme": parsed.scheme,
        "min_nodes": parsed.min_nodes,
        "threshold": fraction(parsed.threshold),
        "corrupt": fraction(sparse and sparse.corrupt),
        "dropping": fraction(sparse and sparse.dropping),
        "colluders": parsed.colluders,
        "groups": [group_of[name] for name in names if group_of],
        "handshake": parsed.handshake,
        "aggregator": parsed.aggregator.name,
        "nodes": names,
        "roster_fingerprint": parsed.roster_fingerprint,
    }
    if isinstance(parsed, secagg.Terms):
        return fields | {"terms_fingerprint": parsed.fingerprint}
    return fields | {
        "terms_fingerprint": parsed.terms_fingerprint,
        "fingerprint": parsed.fingerprint,
    }


def fix_randomness(patched, draws):
    """Hand the product one step's draws. It makes any other afresh, and the step then fails."""
    hybrid.check_available()  # The first call makes a key, which must not take the step's.
    for module, names in {
        "_protocol.header": ["nonce"],
        "_protocol.shares": ["share_nonces"],
        "_protocol.hybrid": ["private_half"],
        "_node.round": ["self_seed"],
        "_node.handshake": ["contribution", "secrets"],
    }.items():
        if names[0] in draws:
            source = io.BytesIO(b"".join(draws[name] for name in names))
            patched.setattr(f"secagg.{module}.os", SimpleNamespace(urandom=source.read))

    patched.setattr(changes, "encode", partial(changes.encode, seed=draws.get("rounding_seed")))
    exact_words = partial(changes.exact_words, seed=draws.get("exact_seed"))
    patched.setattr(changes, "exact_words", exact_words)
    patched.setattr(noise, "add_noise", partial(noise.add_noise, seed=draws.get("noise_seed")))
    patched.setattr(TagHash, "tags", partialmethod(TagHash.tags, seed=draws.get("tag_seed")))
    draw_sizes = partial(sizes.draw_sizes, seed=draws.get("size_seed"))
    patched.setattr("secagg._values.encoder.draw_sizes", draw_sizes)

    # These calls of libsecagg take no seed, so the slow models stand in for them.
    def split(secrets, holders, threshold):
        rows = [bytes(secrets), *pieces(draws["share_coefficients"], len(secrets))]
        assert len(rows) == threshold
        return bytearray().join(reference.shamir_share(rows, 1 + i) for i in range(holders))

    def draw_keys(keys, run, bits):
        numbers = numbers_from(draws["jl_key_seed"], run.word_bytes, run.count, bits)
        keys[:] = jl_model.to_bytes(numbers, run.word_bytes)

    def draw_pad(secret, public_seed):
        numbers = numbers_from(draws["lattice_secret_seed"], SECRET.word_bytes, SECRET.count, 111)
        secret[:] = jl_model.to_bytes(numbers, SECRET.word_bytes)
        return Pad(secret, public_seed, draws["lattice_error_seed"])

    numbers = itertools.count(1)

    def below(modulus):
        width = jl_model.number_bytes(modulus) + 16
        return (
            numbers_from(draws["jl_plaintext_seed"], width, next(numbers), 8 * width)[-1] % modulus
        )

    patched.setattr(shamir, "split", split)
    patched.setattr("secagg._schemes.jl.scheme.draw_keys", draw_keys)
    patched.setattr("secagg._schemes.jl.scheme.secrets", SimpleNamespace(randbelow=below))
    patched.setattr(Pad, "draw", draw_pad)
