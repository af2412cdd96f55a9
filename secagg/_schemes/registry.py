"""Every scheme, by name. A name's position is its code in a session."""

from collections.abc import Callable
from typing import NamedTuple

from .jl.modulus import RSA_2048
from .jl.scheme import JoyeLibert
from .lattice import Lattice, slack
from .lom import Lom
from .scheme import Scheme
from .vector import Vector


class Registered(NamedTuple):
    make: Callable[[Vector, bytes, int], Scheme]
    """Takes the message's vector, its digest, and the session's modulus or 0."""
    version: int = 1
    """The oldest session format that names the scheme."""
    default_modulus: int | None = None
    default_bits: int | None = None
    slack: Callable[[int], int] = lambda nodes: 0
    """The most steps by which the scheme itself moves a sum of so many nodes' narrow words."""
    sums_exactly: bool = True
    """Only then can a sum be checked against its tags."""
    gains_from_precompute: bool = False
    """LOM's masks are cheapest made in one pass with the words."""


SCHEMES = {
    "lom": Registered(lambda vector, digest, modulus: Lom(vector)),
    "jl": Registered(JoyeLibert, default_modulus=RSA_2048, gains_from_precompute=True),
    "lattice": Registered(
        lambda vector, digest, modulus: Lattice(vector, digest),
        version=2,
        default_bits=32,
        slack=slack,
        sums_exactly=False,
        gains_from_precompute=True,
    ),
}
