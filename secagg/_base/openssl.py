"""OpenSSL's configuration can forbid an algorithm, as it does on a machine kept to FIPS 140.

A process holds up to three copies of OpenSSL, each of which reads that configuration: Python's, the
`cryptography` package's, and the system's, which libsecagg links. Their errors mislead, such as "An
Ed25519 private key is 32 bytes long". We say what is missing, and never work round the policy.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import SecaggError

WAY_OUT = (
    "OpenSSL's configuration (openssl.cnf, or the file that OPENSSL_CONF names) may admit only "
    "FIPS algorithms, or leave its default provider out. secagg has no FIPS mode: ask the "
    "machine's administrator to allow the default provider for this program, or use another machine"
)


class OpenSSLError(SecaggError):
    """OpenSSL lacks an algorithm. The message names no path, so another party may see it."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message}. {WAY_OUT}")


@contextmanager
def needing(algorithm: str, user: str = "the cryptography package") -> Iterator[None]:
    """For a call whose input is known to be good, so that only OpenSSL can make it fail."""
    try:
        yield
    except Exception as error:
        raise OpenSSLError(f"{user} cannot get {algorithm} from OpenSSL") from error


def new_sha256(start: bytes | memoryview = b"") -> "hashlib._Hash":
    with needing("SHA-256", "Python's hashlib"):
        state = hashlib.sha256()
    state.update(start)
    return state
