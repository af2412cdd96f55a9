"""The server's side in Flower."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from logging import INFO, WARNING
from typing import Any

from flwr.app import (
    DEFAULT_TTL,
    ArrayRecord,
    ConfigRecord,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from ... import Noise, SparseGraph
from ..._base.checks import name_list
from ..._base.errors import DropoutError, UsageError
from ..._base.files import PathLike
from ..._codec.parcel import Parcel
from ..._parties.attendance import StalledError
from ..._parties.coordinator import Coordinator, RoundOptions
from ..._parties.open_round import OpenRound, Outcome, ParcelExchange
from ..._parties.steps import END_SECONDS
from ..._values.advice import warn_that_dither_adds_up
from .._warnings import WarningLog
from ._buffers import buffers_of, settled, warn_if_turned_negative
from ._carrier import parcels_of, send, ttl_for
from ._mean_only import check_mean_only, has_own_start
from ._optimizer import UnroundedModel, is_optimizer, set_current, starting_from_zero
from ._records import (
    Model,
    as_record,
    model_to_evaluate,
    only_arrays,
    only_record,
    shown_by,
    to_content,
    with_model,
)
from ._scales import Scales
from ._simulation import WARNING_TEXT

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_TASK_TIMEOUT = 3600  # the default of Flower's `Strategy.start`


@dataclass(frozen=True)
class _Sent:
    """A round between its configure call and its aggregate call."""

    round: OpenRound[int]
    model: Model
    buffers: set[str]
    message: Message  # the inner strategy's
    envelopes: list[Metadata]  # of the messages that went out in its place
    grid: Grid


class SecaggStrategy(Strategy):
    """Runs `strategy` on the secure mean, which it gets as if one site had sent it.

    With a handshake, the sites check each model that is the last round's mean. They erase the run's
    keys when `start` ends. In a loop of your own, or inside another wrapper, call `close`.

    Args:
        identity: the server's private key file.
        terms: the terms file that the sites have accepted. It stands for `roster` and for
            `Session`'s options, from `scheme` to `handshake`.
        handshake: for a simulation. A real site insists on one only if its terms have it.
        roster: the sites' public key files; by default, the sites connected at the start.
        train_metrics: the metrics that leave the sites, as weighted means.
        evaluate_metrics: the same, for evaluation. With none, it is skipped.
        bits: with `noise`, `clip` and `max_weight`, as in `Aggregator.open_round`. With `bits`,
            the result of Flower's own optimizers is rounded, so that it travels in as many bits.
        buffers: names or glob patterns of tensors that take the sites' mean, whatever the strategy
            makes of them. Flower's optimizers leave integers and BatchNorm's statistics anyway.
        skip_failed_rounds: keeps the model and goes on, where a round would raise `DropoutError`.
            The run still stops if too many sites refuse for good, or three rounds in a row fail.
        simulation: runs with throwaway keys, in place of `identity`, and protects nothing.
        timeout: the wait, in seconds, for each exchange that needs no training. None is no limit.
        needs_only_mean: your word that a strategy's own code reads no single site's reply.

    Raises:
        UsageError: the strategy needs single sites' replies, or the options do not go together.
        DropoutError: from `start`, if too few sites complete a round.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        identity: PathLike | None = None,
        terms: PathLike | None = None,
        roster: Sequence[PathLike] | None = None,
        train_metrics: Iterable[str] = (),
        evaluate_metrics: Iterable[str] = (),
        scheme: str = "lom",
        min_nodes: int = 3,
        threshold: float | Fraction | None = None,
        sparse: SparseGraph | None = None,
        colluders: int = 0,
        groups: Sequence[Sequence[str]] | None = None,
        handshake: bool = False,
        bits: int | None = None,
        noise: Noise | None = None,
        clip: float | None = None,
        max_weight: int | None = None,
        buffers: Iterable[str] = (),
        skip_failed_rounds: bool = False,
        simulation: bool = False,
        timeout: float | None = 600,
        needs_only_mean: bool = False,
    ) -> None:
        check_mean_only(strategy, vouched=needs_only_mean)
        if simulation and (identity, terms, roster) != (None, None, None):
            raise UsageError(
                "a simulation makes its own keys; leave identity, terms and roster out"
            )
        if identity is None and not simulation:
            raise UsageError(
                "pass identity=, the server's private key file; or simulation=True, in Flower's "
                "simulation runtime"
            )
        self.strategy = strategy
        self._weighted_by_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._metrics = {
            "train": name_list("train_metrics", train_metrics),
            "evaluate": name_list("evaluate_metrics", evaluate_metrics),
        }
        rounds = RoundOptions(clip=clip, max_weight=max_weight, bits=bits, noise=noise)
        rounds.check(self._metrics["train"] + self._metrics["evaluate"])
        self._server: Coordinator[int] = Coordinator(
            identity,
            rounds,
            terms=terms,
            roster=roster,
            scheme=scheme,
            min_nodes=min_nodes,
            threshold=threshold,
            sparse=sparse,
            colluders=colluders,
            groups=groups,
            handshake=handshake,
        )
        self._buffers = name_list("buffers", buffers)
        self._skips, self._vouched = skip_failed_rounds, needs_only_mean
        self._timeout = ttl_for(timeout)
        self._task_timeout: float | None = None  # None if `start` has not seen it
        self._scales, self._unrounded = Scales(), UnroundedModel()
        self._warnings = WarningLog(partial(log, WARNING, "%s"))
        self._run_config = b""
        self._sent: dict[str, _Sent] = {}
        self._last_exchange: ParcelExchange[int] | None = None  # for `close`
        self._last_failure: DropoutError | None = None
        self._has_trained = False
        if simulation:
            log(WARNING, WARNING_TEXT)

    def start(self, *arguments: Any, **options: Any) -> Result:
        """Run the rounds, and then `close`. If the inner strategy has a `start`, that one runs."""
        self._last_failure, self._has_trained = None, False
        try:
            result = self._run_rounds(*arguments, **options)
        finally:
            self.close()
        if (error := self._last_failure) and not self._has_trained:
            raise DropoutError(f"every round was skipped; the last, because {error}", error.pending)
        return result

    def close(self) -> None:
        """End the run: have the sites erase its keys. Without a handshake, nothing is sent.

        It waits for at most a minute, and a warning names the sites that did not answer. A further
        round starts a new run, and sends the whole model.
        """
        exchange, self._last_exchange = self._last_exchange, None
        if exchange is not None:
            self._server.end(exchange)

    def summary(self) -> None:
        log(INFO, "\t├──> Secure aggregation around %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self._inner("configure_train", server_round, arrays, config, grid))
        try:
            return self._open("train", server_round, messages, grid) if messages else []
        except (DropoutError, StalledError) as error:
            self._skip(server_round, error)
            return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        sent = self._sent.pop("train", None)
        if sent is None:
            return None, None
        try:
            outcome = self._finish(sent, replies)
        except (DropoutError, StalledError) as error:
            self._skip(server_round, error)
            return None, None
        self._has_trained, result = True, outcome.result
        if (bits := self._optimizer_bits()) is not None:
            arrays, metrics = self._rounded_step(server_round, sent, outcome, bits)
        else:
            reply = self._reply(sent, outcome, result.mean)
            arrays, metrics = self._inner("aggregate_train", server_round, [reply])
            if arrays is not None:
                arrays = settled(arrays, sent.model, result.mean, sent.buffers)
        if result.scales:
            after = only_record(sent.message.content) if arrays is None else arrays
            self._scales.after(after, result.scales)
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self._inner("configure_evaluate", server_round, arrays, config, grid))
        if not messages:
            return []
        if not self._metrics["evaluate"]:
            log(WARNING, "secagg: evaluation is skipped, since evaluate_metrics= names no metric")
            return []
        try:
            return self._open("evaluate", server_round, messages, grid)
        except DropoutError as error:
            log(WARNING, "secagg: evaluation is skipped: %s", error)
            return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        sent = self._sent.pop("evaluate", None)
        if sent is None:
            return None
        try:
            outcome = self._finish(sent, replies)
        except DropoutError as error:
            log(WARNING, "secagg: evaluation has no result: %s", error)
            return None
        if not outcome.metrics:
            return None
        metrics: MetricRecord | None = self._inner(
            "aggregate_evaluate", server_round, [self._reply(sent, outcome, {})]
        )
        return metrics

    def _run_rounds(self, *arguments: Any, **options: Any) -> Result:
        if not has_own_start(self.strategy):
            # The arguments are grid, initial_arrays, num_rounds and timeout.
            timeout = arguments[3] if len(arguments) > 3 else options.get("timeout", _TASK_TIMEOUT)
            self._task_timeout = ttl_for(timeout)
            return super().start(*arguments, **options)
        if not self._vouched:
            raise UsageError(
                f"{type(self.strategy).__name__} has its own start(), which would see only masked "
                "replies; if it just hands them to aggregate_train and aggregate_evaluate, pass "
                "needs_only_mean=True"
            )
        self._task_timeout = ttl_for(options["timeout"]) if "timeout" in options else None
        with self._in_place_of_inner_steps():
            return self.strategy.start(*arguments, **options)

    def _optimizer_bits(self) -> int | None:
        """The width to which the strategy's steps are rounded, if they are."""
        return self._server.bits if is_optimizer(self.strategy) else None

    def _rounded_step(
        self, round: int, sent: _Sent, outcome: Outcome, bits: int
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        mean, change = outcome.result.mean, outcome.result.change
        with starting_from_zero(self.strategy, change):
            reply = self._reply(sent, outcome, change)
            steps, metrics = self._inner("aggregate_train", round, [reply])
        parameters = {name: each for name, each in sent.model.items() if name not in sent.buffers}
        with self._warnings.catching():
            warn_that_dither_adds_up([name for name, it in parameters.items() if it.itemsize == 2])
        stepped = self._unrounded.moved(parameters, steps, bits)
        warn_if_turned_negative(stepped, sent.model, mean)
        model = {**mean, **stepped}
        set_current(self.strategy, model)
        return as_record(model), metrics

    def _inner(self, step: str, *arguments: object) -> Any:
        """Call the inner strategy's own step, also while ours stands in its place."""
        if getattr(self.strategy, step) == getattr(self, step):
            return getattr(type(self.strategy), step)(self.strategy, *arguments)
        return getattr(self.strategy, step)(*arguments)

    @contextmanager
    def _in_place_of_inner_steps(self) -> Iterator[None]:
        for step in _STEPS:
            setattr(self.strategy, step, getattr(self, step))
        try:
            yield
        finally:
            for step in _STEPS:
                delattr(self.strategy, step)

    def _skip(self, round: int, error: DropoutError | StalledError) -> None:
        if isinstance(error, StalledError):
            raise DropoutError(str(error), error.pending) from None
        if not self._skips:
            advice = "To keep the model and go on in such a case, pass skip_failed_rounds=True."
            raise DropoutError(f"{error}\n{advice}", error.pending) from None
        self._last_failure = error
        log(WARNING, "secagg: round %s is skipped: %s", round, error)

    def _open(self, tag: str, round: int, messages: list[Message], grid: Grid) -> list[Message]:
        first, trains = messages[0], tag == "train"
        tasks = (shown_by(message, b"", has_model=False).unordered for message in messages)
        task = next(tasks)
        if any(other != task for other in tasks):
            raise UsageError(
                "the strategy sends sites different models or settings, which could single one "
                "out; send the same to all, and keep a site's own settings in its --node-config"
            )
        buffers, scales = set(), None
        if trains:
            model = only_arrays(first.content)
            if not model:
                raise UsageError("the sites' tensors must be known ahead; start from a whole model")
            buffers = buffers_of(model, self.strategy, self._buffers)
        else:
            model = model_to_evaluate(first.content)
        exchange = partial(self._exchange, grid, first.metadata, self._timeout)
        short_wait = min(self._timeout, END_SECONDS)
        self._last_exchange = partial(self._exchange, grid, first.metadata, short_wait)
        self._server.greet(round, grid.get_node_ids(), exchange)
        if trains and self._server.bits is not None:
            scales = self._scales.before(only_record(first.content))
        with self._warnings.catching():
            opened = self._server.open_round(
                round,
                [message.metadata.dst_node_id for message in messages],
                exchange,
                tag=tag,
                model=model,
                trains=trains,
                shown=shown_by(first, self._run_config, has_model=bool(model)),
                metrics=self._metrics[tag],
                scales=scales,
            )
        patches = {node: opened.patch_for(node) for node in opened.cohort}
        about, ttl = first.metadata, self._task_ttl(first.metadata.ttl)
        outgoing = [
            Message(content, node, about.message_type, ttl=ttl, group_id=about.group_id)
            for node, content in self._contents(opened, first, patches).items()
        ]
        envelopes = [message.metadata for message in outgoing]
        self._sent[tag] = _Sent(opened, model, buffers, first, envelopes, grid)
        return outgoing

    def _task_ttl(self, chosen: float) -> float:
        """A shorter TTL that the inner strategy has chosen holds, as it does without secagg."""
        if self._task_timeout is None:
            return chosen
        return self._task_timeout if chosen == DEFAULT_TTL else min(chosen, self._task_timeout)

    def _contents(
        self, round: OpenRound[int], task: Message, patches: Mapping[int, bytes | None]
    ) -> dict[int, RecordDict]:
        """What each node is sent. Where its patch is None, that holds the whole model."""
        request = {**round.request, "weighted_by_key": self._weighted_by_key.encode()}

        @cache  # Nodes that need the same share their records, which Flower then hashes once.
        def content(patch: bytes | None) -> RecordDict:
            if patch is None:
                return RecordDict({**task.content, **to_content(request)})
            without_model = with_model(task.content, {})
            return RecordDict({**without_model, **to_content({**request, "patch": patch})})

        return {node: content(patch) for node, patch in patches.items()}

    def _finish(self, sent: _Sent, replies: Iterable[Message]) -> Outcome:
        def resend(nodes: list[int]) -> Iterator[tuple[int, object]]:
            contents = self._contents(sent.round, sent.message, dict.fromkeys(nodes))
            about, timeout = sent.message.metadata, self._task_timeout or _TASK_TIMEOUT
            return send(sent.grid, contents, about.message_type, timeout, about.group_id)

        uploads = parcels_of(replies, sent.envelopes)
        exchange = partial(self._exchange, sent.grid, sent.message.metadata, self._timeout)
        with self._warnings.catching(steps_from_change=self._optimizer_bits() is not None):
            outcome = self._server.finish(sent.round, uploads, exchange, resend)
        log(INFO, "%s", outcome.summary)
        return outcome

    def _reply(self, sent: _Sent, outcome: Outcome, arrays: Model) -> Message:
        weight = outcome.result.total_weight
        metrics: dict[str, Any] = {self._weighted_by_key: weight, **outcome.metrics}
        content = RecordDict({"metrics": MetricRecord(metrics)})
        if arrays:
            (key,) = sent.message.content.array_records
            content[key] = as_record(arrays)
        return Message(content, reply_to=sent.message)

    def _exchange(
        self, grid: Grid, task: Metadata, timeout: float, parcels: Mapping[int, Parcel]
    ) -> Iterator[tuple[int, object]]:
        # Mods see only the message types that have a handler, so every step takes the task's type.
        contents = {node: to_content(sent) for node, sent in parcels.items()}
        for node, reply in send(grid, contents, task.message_type, timeout, task.group_id):
            if isinstance(reply, dict) and isinstance(reply.get("run_config"), bytes):
                self._run_config = self._run_config or reply["run_config"]
            yield node, reply
