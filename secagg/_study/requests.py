"""A site's comparison of a signed request with the one that it has worked out itself.

Each function raises `PeerError` to refuse.
"""

from collections.abc import Mapping
from typing import Any

from .._base.checks import quoted
from .._base.errors import PeerError
from .._protocol.proof import claim_of
from .._protocol.request import Request
from .._values import planning, tree
from .._values.base import Base
from .._values.layout import Layout
from .._values.noise import Noise
from .._values.patch import Patch


def signed_request_in(patch: Patch) -> Request:
    """The check of the patch's sum covers this request too."""
    if not patch.has_proof:
        raise PeerError("the patch is no round's sum, so it cannot be checked")
    return claim_of(patch)[0]


def check_exact_sum(
    request: Request, round: int, tag: str, like: Any, bound: bytes, bits: int | None = None
) -> None:
    """For a sum that no model takes part in. `bits` are those of a scheme without exact words."""
    check_name(request, round, tag)
    check_width(request.layout, bits, None)
    check_layout(request.layout, like, None, Base(None), None)
    check_binding(request, bound)


def check_name(request: Request, round: int, tag: str) -> None:
    if (request.round, request.tag) != (round, tag):
        raise PeerError(
            f"the sum is for {request.tag!r} in round {request.round}, and the study is at "
            f"{tag!r} in round {round}"
        )


def check_width(layout: Layout, bits: int | None, noise: Noise | None) -> None:
    if (layout.bits, layout.noise) != (bits, noise):
        raise PeerError(
            f"the sum has bits={layout.bits} and noise={layout.noise}, and the study has "
            f"bits={bits} and noise={noise}"
        )
    if layout.max_weight is not None:
        raise PeerError("the sum limits the sites' weights, and the study does not")


def check_layout(
    layout: Layout, like: Any, aux_like: Any, base: Base, scales: Mapping[str, float] | None
) -> None:
    """Call after `check_width`. The core checks the rest of `layout.changes`."""
    own, _ = planning.plan(
        like,
        aux_like,
        aux_weighted=False,
        clip=None,
        max_weight=None,
        nodes=layout.nodes,
        changes=layout.changes,
        base=base,
        scales=scales,
    )
    # A packing leaves tied tensors out, so no two may share their words.
    expected = {name: each._replace(tied_to=None) for name, each in own.declared.items()}
    names = expected | layout.declared
    if odd := [name for name in names if layout.declared.get(name) != expected.get(name)]:
        raise PeerError(
            f"the sum gives {quoted(odd, 3)} another range, shape, weighting or tie than follows "
            "from the study and its checked sums"
        )


def check_binding(request: Request, model: Any) -> None:
    if request.model_digest != tree.model_digest(model):
        raise PeerError(
            "the sum is not bound to the study's state and settings as this site has them"
        )
