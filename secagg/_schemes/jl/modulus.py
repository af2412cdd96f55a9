"""The Joye-Libert modulus: the default one, what any other must satisfy, and new ones."""

import math
import secrets

from ..._base.errors import UsageError

MIN_BITS = 2048
MAX_BITS = 8192

# The RSA-2048 challenge number. RSA Laboratories says that its factors were never kept.
RSA_2048 = int(
    "251959084756578934940271832400483985714292821262040320277771378360436620207075955562640185"
    "258807844069182906412495150821892985591491761845028084891200728449926873928072877767359714"
    "183472702618963750149718246911650776133798590957000973304597488084284017974291006424586918"
    "171951187461215151726546322822168699875491824224336372590851418654620435767984233871847744"
    "479207399342365848238242811981638150106748104516603773060562016196762561338441436038339044"
    "149526344321901146575444541784240209246165157233507787077498171257724679629263863563732899"
    "12154831438167899885040445364023527381951378636564391212010397122822120720357"
)

_SMALL_NUMBERS = math.factorial(1000)


def check_modulus(modulus: object) -> int:
    """Return `modulus`, unless it is plainly unfit. No test can show that nobody can factor it."""
    if not isinstance(modulus, int):
        raise UsageError(f"the modulus must be an int, not {type(modulus).__name__}")
    if modulus < 0:
        raise UsageError("the modulus must be positive")
    if not MIN_BITS <= modulus.bit_length() <= MAX_BITS:
        raise UsageError(
            f"the modulus has {modulus.bit_length():,} bits, but needs {MIN_BITS:,} to "
            f"{MAX_BITS:,}; use the default, or one from secagg.jl.generate_modulus()"
        )
    if modulus != RSA_2048 and _is_easily_factored(modulus):
        raise UsageError(
            "anyone can factor this modulus: it is a prime, or has a small factor or two close "
            "ones; use the default, or one from secagg.jl.generate_modulus()"
        )
    return modulus


def _is_easily_factored(modulus: int) -> bool:
    import gmpy2  # slow to load, and the default modulus does without it

    # The first step of Fermat's method finds squares too.
    root = math.isqrt(modulus - 1) + 1
    return bool(
        math.gcd(modulus, _SMALL_NUMBERS) != 1
        or gmpy2.is_square(root * root - modulus)
        or gmpy2.is_power(modulus)
        or gmpy2.powmod(2, modulus - 1, modulus) == 1
    )


def generate_modulus(bits: int = 2048) -> int:
    """Return the product of two random primes, of 2,048 or 3,072 bits.

    Whoever knows the primes can read single values, so a party outside the federation runs this,
    in a process that then ends: Python cannot wipe the primes from memory.

    Raises:
        UsageError: `bits` is neither 2048 nor 3072.
    """
    if not isinstance(bits, int) or bits not in (2048, 3072):
        raise UsageError(f"a new modulus has 2048 or 3072 bits, not {bits!r}")
    return check_modulus(_random_prime(bits // 2) * _random_prime(bits // 2))


def _random_prime(bits: int) -> int:
    import gmpy2

    while True:
        # With its top two bits set, the product of two such primes has all 2 * bits bits.
        candidate = secrets.randbits(bits) | 3 << (bits - 2) | 1
        if gmpy2.is_prime(candidate, 64):
            return candidate
