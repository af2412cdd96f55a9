"""A machine whose OpenSSL forbids our algorithms. A process reads that configuration only once."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from cryptography.exceptions import UnsupportedAlgorithm
from own_loop import Federation

from secagg import DropoutError, Identity, SecaggError
from secagg._protocol import algorithms

ONLY_FIPS = "openssl_conf=a\n[a]\nalg_section=b\n[b]\ndefault_properties=fips=yes\n"
# Python and the cryptography package load the default provider themselves, and libsecagg does not.
NO_DEFAULT_PROVIDER = "openssl_conf=a\n[a]\nproviders=b\n[b]\nbase=c\n[c]\nactivate=1\n"

# Prints how each of the calls in its arguments ends.
TRY_EACH = """
import json, sys
import numpy as np
from secagg import *
from secagg._cli import main
from secagg.integrations.fedbiomed import SecaggLomCrypter

def command(*arguments):
    assert main(arguments) == 1

outcomes = []
for call in sys.argv[1:]:
    try:
        outcomes.append(repr(eval(call)))
    except SecaggError as error:
        outcomes.append(str(error))
print(json.dumps(outcomes))
"""
ROUND = [
    "simulate([np.zeros(3)] * 3)",
    "Server('terms', 'server.key', print)",
    "SecaggLomCrypter().encrypt(1, 'a', [0.5], {'b': bytes(32)}, ['a', 'b'])",
]


@pytest.fixture
def federation(tmp_path):
    federation = Federation(tmp_path)
    federation.terms.save(tmp_path / "terms")
    federation.key.save(tmp_path / "server.key")
    return federation


def run_under(configuration, folder, *calls):
    (folder / "openssl.cnf").write_text(configuration)
    done = subprocess.run(
        [sys.executable, "-c", TRY_EACH, *calls],
        cwd=folder,
        env=os.environ | {"OPENSSL_CONF": str(folder / "openssl.cnf")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def names_the_cause(text):
    return all(word in text for word in ("OpenSSL", "FIPS", "administrator"))


def test_every_way_in_names_a_fips_configuration(federation):
    calls = [
        *ROUND,
        "Identity.generate('hub')",
        "Identity.load('a.key')",
        "Terms.load('terms')",
        "Site('a.json')",
        "make_patch(np.ones(3), base=np.zeros(3), bits=16)",
    ]
    commands = [
        "command('identity', 'hub', '-o', 'hub.key')",
        "command('inspect', 'terms')",
        "command('audit', 'a.json')",
        "command('simulate', 'a.npz', 'a.npz')",
    ]
    np.savez(federation.folder / "a", w=np.ones(2))
    outcomes, printed = run_under(ONLY_FIPS, federation.folder, *calls, *commands)
    assert [
        call for call, said in zip(calls, outcomes, strict=False) if not names_the_cause(said)
    ] == []
    assert [names_the_cause(line) for line in printed.splitlines()] == [True] * len(commands)
    assert not (federation.folder / "hub.key").exists()


def test_a_site_whose_libcrypto_lacks_the_ciphers_says_so_in_its_greeting(federation):
    federation.lost = lambda name: True
    with pytest.raises(DropoutError):
        federation.server().round({"w": np.zeros(3)})
    greeting = f"Site('a.json').handle({dict(federation.sent)['a']!r}, print)"
    (name, *outcomes), _ = run_under(
        NO_DEFAULT_PROVIDER, federation.folder, "Identity.load('a.key').name", greeting, *ROUND
    )
    assert name == "'a'"  # What needs no missing algorithm still works.
    assert [names_the_cause(said) for said in outcomes] == [True] * 4


def test_a_real_fips_provider_lacks_only_some_algorithms(monkeypatch):
    class Forbidden:
        def from_private_bytes(self, key):
            raise UnsupportedAlgorithm("not supported by this version of OpenSSL")

    monkeypatch.setattr(algorithms, "X25519PrivateKey", Forbidden())
    algorithms.check_key_algorithms.cache_clear()
    with pytest.raises(SecaggError, match=r"cannot get X25519 from OpenSSL.*FIPS"):
        Identity.generate("hub")
