"""The asks of one phase, by node. Large ones are made on demand, so they need not all be held."""

from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

_HELD_BYTES = 2**26


def asks_from(makers: Mapping[str, Callable[[], bytes]]) -> Mapping[str, bytes]:
    """A dict or, where the asks would fill much memory, a mapping that makes each on demand."""
    asks = _OnDemand(makers)
    ask_size = len(next(iter(asks.values()), b""))
    return asks if ask_size * len(asks) > _HELD_BYTES else dict(asks)


class _OnDemand(UserDict[str, Any]):
    def __getitem__(self, node: str) -> bytes:
        make: Callable[[], bytes] = self.data[node]
        return make()
