"""For objects that hold private keys, which a pickle would carry to places that nobody chose."""

from typing import ClassVar, NoReturn, TypeVar

from .errors import UsageError

U = TypeVar("U", bound="Unpicklable")


class Unpicklable:
    """A copy is the object itself, so a subclass keeps no changing state in memory."""

    _instead: ClassVar[str]

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"this {type(self).__name__} holds private keys, and is never pickled; {self._instead}"
        )

    def __copy__(self: U) -> U:
        return self

    def __deepcopy__(self: U, memo: object) -> U:
        return self
