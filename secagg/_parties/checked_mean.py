"""A site's check of a model that comes as a round's sum, and what its operator is told.

The site refuses only a patch that fails the check. A server may also send a model that is no sum,
or a true sum that is not the whole, latest one. That may be honest, so the site goes on, and warns.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._base.checks import quoted
from .._base.errors import PeerError
from .._native.vectors import STORAGE
from .._node.key_store import LacksKeysError
from .._node.node import Node, checked_sum, has_spent_a_round, last_upload_of
from .._protocol.sum_tags import has_sum_tags
from .._values.base import Snapshot
from .._values.patch import Patch
from .._values.result import Result
from .steps import LacksModelError, log


class CheckedMean(NamedTuple):
    model: Snapshot
    result: Result
    may_be_stale: bool


def checked_mean(patch: Patch, base: Snapshot, node: Node) -> CheckedMean:
    """Check a round's patch, and apply it. For one that needs no base, pass `patch.whole()`.

    Raises:
        LacksModelError: the site has no key to check it with.
        PeerError: the patch is damaged, or is not the sum that it claims to be.
    """
    means: dict[str, NDArray[Any]] = {}

    def keep_if_listed(name: str, mean: NDArray[Any]) -> None:
        if name in patch.listed:
            means[name] = mean.view(STORAGE[base.infos[name].dtype])

    try:
        result = checked_sum(node, patch, base, keep_if_listed)
    except LacksKeysError:  # The site sat out that handshake, or its keys have grown too old.
        raise LacksModelError from None
    except PeerError:
        patch.check_checksum()  # so that an accident on the way is not blamed on the server
        raise
    if patch.base_digest:
        return CheckedMean(patch.applied_to(base, means), result, may_be_stale=False)
    # No base ties this sum to the model that the site holds, so any of the run's sums would pass.
    is_latest = last_upload_of(node, base.infos) == result.digest
    return CheckedMean(base, result, may_be_stale=not is_latest)


def report_model(node: Node, model: Snapshot, checked: CheckedMean | None) -> None:
    """Log what is known of a model that is new to the site."""
    if checked is None and not has_spent_a_round(node):
        digest = model.digest.hex()[:16]
        log.info("secagg: %r starts a run from the server's own model, %s", node.name, digest)
    elif doubt := _doubt(checked):
        log.warning("secagg: %r cannot check this round's model. %s", node.name, doubt)
    elif checked is not None:
        log.info(
            "secagg: %r has checked that the model is the mean of round %d over %s",
            node.name,
            checked.result.round,
            quoted(checked.result.nodes),
        )


def report_other_tensors(node: Node, what: str) -> None:
    """For tensors that a task holds beside its model. They can steer it as a false model would."""
    if has_sum_tags(node.session):
        log.warning("secagg: the server has sent %r %s, which nobody can check", node.name, what)


def _doubt(checked: CheckedMean | None) -> str:
    if checked is None:
        return (
            "It came without a sum to check it by. That is so if the server has changed the last "
            "sum, as its optimizer would, if this site has missed a round, or if a study has "
            "check_model = false"
        )
    number, skipped = checked.result.round, checked.result.skipped
    if skipped:
        return (
            f"It is the mean of round {number} but for {quoted(skipped, 3)}, which the server has "
            "left as they were. It does so if a site is gone at a second sum"
        )
    if checked.may_be_stale:
        return (
            f"It is the mean of round {number}, which is not the last that this site trained in. "
            "Without bits, a site cannot tell that from an old mean"
        )
    return ""
