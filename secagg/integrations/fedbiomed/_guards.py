"""Errors that Fed-BioMed's handlers catch too, and warnings about what its format allows."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from ..._base import errors
from ..._base.checks import whole
from ..._base.limits import MAX_INTEGER
from ..._base.openssl import new_sha256

try:
    from fedbiomed.common.exceptions import FedbiomedSecaggCrypterError as _TheirError
except ImportError:  # the crypters work without Fed-BioMed
    _TheirError = Exception

_REMEMBERED_MASKS = 2**16
_used_masks: OrderedDict[bytes, None] = OrderedDict()
_lock = threading.Lock()


class CrypterUsageError(errors.UsageError, _TheirError):  # type: ignore[misc]
    """The caller's mistake."""


class CrypterPeerError(errors.PeerError, _TheirError):  # type: ignore[misc]
    """The nodes' vectors do not make a sum."""


class FedBioMedWarning(UserWarning):
    """Fed-BioMed's format is about to lose privacy or accuracy."""


def warn(message: str) -> None:
    """Point at whoever called the crypter's method that called our caller."""
    warnings.warn(message, FedBioMedWarning, stacklevel=4)


def checked(value: object, name: str, least: int, most: int = MAX_INTEGER) -> int:
    try:
        return whole(name, value, least, most)
    except errors.UsageError as error:
        raise CrypterUsageError(str(error)) from None


def check_vectors(params: Any) -> None:
    if not (isinstance(params, list) and params and all(isinstance(p, list) for p in params)):
        raise CrypterUsageError("params must be a list that holds each node's list of integers")
    if len({len(vector) for vector in params}) > 1:
        raise CrypterPeerError("the nodes' vectors differ in length; they must share one model")


def note_masks(seeds: Iterable[bytes], current_round: int) -> None:
    """Warn if this process has used one of these secrets in this round before."""
    names = {new_sha256(b"%d:" % current_round + seed).digest() for seed in seeds}
    with _lock:
        reused = any(name in _used_masks for name in names)
        _used_masks.update(dict.fromkeys(names))
        while len(_used_masks) > _REMEMBERED_MASKS:
            _used_masks.popitem(last=False)
    if reused:
        warn(
            f"a mask of round {current_round} is used twice, so whoever sees both vectors learns "
            "their difference. Fed-BioMed does this for optimizer aux vars, and for its "
            "validation value unless secagg_insecure_validation is off"
        )
