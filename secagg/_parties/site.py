"""A site, for a training loop of one's own."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .._base.errors import PeerError, UsageError
from .._base.files import PathLike, as_path
from .._codec.kinds import Kind
from .._codec.parcel import Parcel, field
from .._node.site_folder import SiteFolder
from . import envelope
from .site_steps import Arrival, JoinedRound, refusal_for, reply_to
from .steps import PROTECT, NoReply, Shown, log, version_of

Train = Callable[[Any, dict[str, Any]], tuple[Any, ...]]


class Site:
    """One site of a federation. Pass it each message of a `Server`, and send its reply back.

    It keeps nothing in memory between messages, so each may go to a new process. It reads its
    configuration for every message, so a changed rule holds at once.

    Under terms with a handshake, it checks every model that comes as a round's sum, and refuses one
    that fails. A server may send any other model too. The site then trains, and logs a warning.

    Args:
        config: the site's JSON file, which names its key, its state folder and its rules.

    Raises:
        UsageError: the file has a bad setting.
        StorageError: the file, the key or the privacy ledger is missing or damaged.
    """

    def __init__(self, config: PathLike) -> None:
        self._path = as_path(config).absolute()
        self._name = SiteFolder.load(config).name

    @property
    def name(self) -> str:
        """The site's name on the roster, under which the server addresses it."""
        return self._name

    def __repr__(self) -> str:
        return f"Site(name={self._name!r})"

    def handle(self, message: bytes, train: Train) -> bytes:
        """Do what a message asks, and return the reply. A repeated message gets the same reply.

        A refusal or a failure also comes back as a reply, which holds only what the site's rules
        let out. The cause is logged, and kept in `last-failure.txt` in the state folder.

        Args:
            message: from the server's `exchange`.
            train: called as `train(model, config)` once for each round that the site accepts.
                `model` is in the containers and the array library that the server's had, on the
                CPU, and may be changed in place. It returns `(values, weight)` or
                `(values, weight, metrics)`: the trained model, a whole number such as the count of
                rows, and a mapping of numbers. A tensor that `values` leaves out has not changed.
                With `bits`, `values` may be float32 where the model has a 16-bit float.
                No class travels: a dataclass arrives as a `SimpleNamespace`, and an array of
                another library than NumPy, PyTorch or JAX as a NumPy array.

        Raises:
            UsageError: `message` is no bytes, or `train` is no function.
        """
        if not isinstance(message, bytes | bytearray | memoryview):
            raise UsageError(f"message must be bytes, not {type(message).__name__}")
        if not callable(train):
            raise UsageError("train must be a function of (model, config)")
        with ExitStack() as locks:
            return envelope.to_bytes(Kind.SITE_REPLY, self._reply(message, train, locks))

    def _reply(self, message: bytes, train: Train, locks: ExitStack) -> Parcel | NoReply:
        try:
            site = SiteFolder.load(self._path)
            received = envelope.from_bytes(Kind.SERVER_MESSAGE, message)
            if isinstance(received, NoReply):
                raise PeerError("the server's message holds no step")
            if field(received, "step") != PROTECT:
                return reply_to(site, received)
            if version_of(received) < 3:  # Those versions would not bind the task.
                raise PeerError("the server's message is damaged: its version is under 3")
            arrival = Arrival(site, received)
            locks.enter_context(arrival.one_at_a_time())
            task = field(received, "task")
            model, config = envelope.read_task(task, arrival.patched_model())
            joined = arrival.join(Shown(in_order=task), model)
        except Exception as error:
            return refusal_for(error)
        if not isinstance(joined, JoinedRound):
            return joined
        try:
            return joined.protect(*_checked_result(train(model, config)))
        except (Exception, SystemExit) as error:
            log.exception("secagg: training failed at %r, and its result was not sent", self._name)
            return joined.fail(error)


def _checked_result(result: object) -> tuple[Any, Any, Mapping[str, Any]]:
    match result:
        case tuple((values, weight)):
            return values, weight, {}
        case tuple((values, weight, Mapping() as metrics)):
            return values, weight, metrics
    raise UsageError("train must return (values, weight), or (values, weight, a dict of metrics)")
