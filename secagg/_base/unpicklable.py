"""For objects that hold private keys, which a pickle would carry to places that nobody chose."""

from typing import ClassVar, NoReturn, TypeVar

from .errors import UsageError

U = TypeVar("U", bound="Unpicklable")


class Uncopyable:
    """Refuses `pickle`, and `copy` too, which works through the same method.

    This suits an object whose state changes: a copy could spend its keys a second time.
    """

    _instead: ClassVar[str]  # the way out, for the error

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"this {type(self).__name__} holds private keys, and is never pickled or duplicated; "
            f"{self._instead}"
        )


class Unpicklable(Uncopyable):
    """Refuses `pickle`, but `copy` returns the object itself.

    So a subclass must keep no changing state in memory.
    """

    def __copy__(self: U) -> U:
        return self

    def __deepcopy__(self: U, memo: object) -> U:
        return self
