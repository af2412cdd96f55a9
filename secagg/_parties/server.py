"""A server, for a training loop of one's own."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from .._aggregator.driver import Exchange
from .._base.checks import instance, name_list
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from .._codec.kinds import Kind
from .._codec.parcel import Parcel
from .._protocol.identity import Identity
from .._protocol.session import Terms
from .._values.noise import Noise
from .._values.result import Result
from . import envelope
from .coordinator import Coordinator, RoundOptions
from .steps import NoReply, Shown, log, printable
from .terms_option import as_terms


class Server:
    """The server of one run. Each of its sites is a `Site`.

    It greets the sites, leaves out those that are away where the terms allow that, runs each
    round's follow-ups, and carries the scales from one round to the next.

    Under terms with a handshake it runs that too, and the sites check each model that is the last
    round's `mean`. Call `close` when the run ends, or use the server in a `with` block.

    Args:
        terms: the terms that the sites have accepted, or their file.
        identity: the server's private key, or its file.
        exchange: as in `drive`. It takes `{site's name: message}`, and yields `(name, reply)` for
            each site that answers in time. For a site that it cannot reach, it may yield a
            `PeerError` in place of the reply. It is free to send a message more than once.
        bits: 8, 16 or 32, as in `Aggregator.open_round`.
        noise: as in `Aggregator.open_round`. Sites with a budget need it.
        metrics: the names of the metrics that leave the sites, as weighted means.

    Raises:
        UsageError: an option is bad, or `identity` is not the one that the terms name.
        StorageError: a file is missing or damaged.
    """

    def __init__(
        self,
        terms: PathLike | Terms,
        identity: PathLike | Identity,
        exchange: Exchange,
        *,
        bits: int | None = None,
        noise: Noise | None = None,
        metrics: Iterable[str] = (),
    ) -> None:
        if not callable(exchange):
            raise UsageError("exchange must be a function of {site's name: message}")
        if not isinstance(identity, Identity):
            identity = Identity.load(identity)
        self._metrics = name_list("metrics", metrics)
        options, agreed = RoundOptions(bits=bits, noise=noise), as_terms(terms)
        options.check(self._metrics)
        self._coordinator: Coordinator[str] = Coordinator(identity, options, terms=agreed)
        self._names = [node.name for node in agreed.nodes]
        self._exchange = exchange
        self._number = 0
        self._scales: dict[str, float] | None = None

    def round(self, model: Any, config: Mapping[str, Any] | None = None) -> Result:
        """Have the sites train `model`, and return the weighted mean of what they made of it.

        The sites get `model` bit for bit. With `bits`, it takes as few bytes as an upload if it is
        the last round's `mean`, or if `apply_patch` made it from the last round's model.

        If a site leaves just before a second sum, the tensors that needed it stay as they were. The
        result's `skipped` names them, and a warning is logged.

        Args:
            model: an array or a tensor, or a nested list or mapping of them, such as a
                `state_dict()`. The result's `mean` has the same form.
            config: JSON values for the sites' `train`. All sites get the same.

        Raises:
            DropoutError: too few sites completed this round; the message gives their reasons.
                Another round may succeed.
            PeerError: the run cannot go on. Too many sites refuse for good, or this is the third
                round in a row without a result.
            UsageError: `model` or `config` holds something that cannot be sent, the weights add up
                to 0, or a site with rules lacks one of the `metrics` in the run's first round.
        """
        config = {} if config is None else config
        instance("config", config, Mapping)
        task = envelope.task_of(model, config)
        self._number += 1
        self._coordinator.greet(self._number, self._names, self._carry)
        opened = self._coordinator.open_round(
            self._number,
            self._names,
            self._carry,
            tag="train",
            model=model,
            shown=Shown(in_order=task),
            metrics=self._metrics,
            scales=self._scales,
        )

        @cache  # Sites that need the same get the same bytes, which are then held once.
        def message(patch: bytes | None) -> bytes:
            parts = {"task": task, "patch": opened.whole_model() if patch is None else patch}
            return envelope.to_bytes(Kind.SERVER_MESSAGE, opened.request | parts)

        def resend(names: list[str]) -> Iterator[tuple[str, Parcel | NoReply]]:
            return self._send(dict.fromkeys(names, message(None)))

        uploads = self._send({name: message(opened.patch_for(name)) for name in opened.cohort})
        outcome = self._coordinator.finish(opened, uploads, self._carry, resend)
        log.info("%s", outcome.summary)
        result = outcome.result
        result.metrics, result.aux = outcome.metrics, None
        self._scales = result.scales
        return result

    def close(self) -> None:
        """End the run: have the sites erase its keys. Without a handshake, nothing is sent.

        A warning names the sites that did not answer. A further round starts a new run.
        """
        self._coordinator.end(self._carry)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _carry(self, parcels: Mapping[str, Parcel]) -> Iterator[tuple[str, Parcel | NoReply]]:
        return self._send(
            {name: envelope.to_bytes(Kind.SERVER_MESSAGE, each) for name, each in parcels.items()}
        )

    def _send(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, Parcel | NoReply]]:
        for name, reply in self._exchange(messages):
            yield name, _read(reply)


def _read(reply: bytes | PeerError) -> Parcel | NoReply:
    if isinstance(reply, PeerError):
        return NoReply(printable(str(reply)))
    try:
        return envelope.from_bytes(Kind.SITE_REPLY, reply)
    except PeerError as error:
        return NoReply(str(error))
