"""A study in one process: real sites with throwaway keys, called directly, on a simulated clock."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._base.errors import DropoutError, PeerError, UsageError, in_words
from .._base.openssl import new_sha256
from .._base.scratch import scratch_folder
from .._codec.kinds import Kind, claimed_kind
from .._link.remote import RemoteSites, throwaway_server
from .._node.site_folder import SiteFolder
from .._protocol.graph import whole_groups
from .._protocol.session import Terms
from .._torch.seeds import derive_seed
from .._torch.tensors import Tensors
from ..training import MetricsStream, TrainingPlan
from ..training._api import aggregation_seconds
from ._clock import VALIDATION_COST, NodeProfile, Timing
from ._functions import BUILT_IN, NodeFunction
from ._network import Network, StoppedError
from ._site import SiteWorker
from ._terms import with_keys

log = logging.getLogger("secagg.federation")

ROUNDS_PER_SESSION = 25  # A node's file grows with every upload of its session.


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    """The sites to play, and their made-up machines and lines."""

    plan: type[TrainingPlan]
    is_plain: bool
    data: Mapping[str, Any]
    profiles: Mapping[str, NodeProfile]
    dropout: float
    seed: int
    metrics: MetricsStream | None
    device: torch.device | str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.data)


class SimulatedNetwork(Network):
    """Use it in a `with` block, which removes the sites' keys, node files and models.

    A site's failure is the user's own mistake here, so it is raised and is no dropout.
    """

    def __init__(
        self, simulation: Simulation, terms: Terms, bits: int | None, states: Path | None
    ) -> None:
        self._simulation, self._functions = simulation, dict(BUILT_IN)
        self._round, self._dropped = 0, frozenset[str]()
        self._kind: Kind | None = None
        self._validation_errors: dict[str, BaseException | None] = {}
        self._told_doubts: set[str] = set()
        with ExitStack() as self._session_files, ExitStack() as files:
            # The sites' models outlast their sessions, but not the run.
            self._models = files.enter_context(scratch_folder())
            self._states = states or self._models
            super().__init__(*self._new_sites(terms), bits, is_plain=simulation.is_plain)
            self._files, self._session_files = files.pop_all(), self._session_files.pop_all()

    def __exit__(self, *exception: object) -> None:
        with self._files, self._session_files:
            self._end_session()  # The sites' states may outlast the run, and so would an update.

    def resume_from(self, model: Tensors) -> None:
        """These sites stand for ones that have scored the model, so they are handed it.

        A download would add to the simulated time, on which a selection may depend. The run would
        then differ from an unbroken one.
        """
        snapshot = self._feed.publish(model)
        for name, worker in self._workers.items():
            worker.node.hold(snapshot)
            self._feed.delivered(name)

    def begin_round(self, number: int) -> None:
        if number and number % ROUNDS_PER_SESSION == 0:
            self._session_files.close()
            self._start_session(*self._new_sites(self._terms))
        simulation, names = self._simulation, self._sites.names
        luck = np.random.default_rng(derive_seed(simulation.seed, "dropout", number))
        draws = zip(names, luck.random(len(names)), strict=True)
        staying = whole_groups(self._terms, (n for n, draw in draws if draw >= simulation.dropout))
        self._round, self._dropped = number, frozenset(names).difference(staying)
        for name in self._functions.keys() - BUILT_IN.keys():  # the last round's closures
            del self._functions[name]
        super().begin_round(number)
        if number:
            # Real sites in an unbroken run would still have the keys of round 0. So a new session,
            # here or after a resume, must not add its handshake to the bytes or the simulated time.
            self._prepare_keys(names)
            self.costs.work.clear()

    def dropouts(self) -> frozenset[str]:
        return self._dropped

    def function_name(self, function: NodeFunction, tag: str) -> str:
        """These sites share the strategy's memory, so they can be handed any function."""
        if function in BUILT_IN.values():
            return super().function_name(function, tag)
        self._functions[f"sum/{tag}"] = function
        return f"sum/{tag}"

    def validation_error(self, name: str) -> BaseException | None:
        return self._validation_errors.get(name)

    def round_lost(self, number: int, error: DropoutError) -> None:
        """These dropouts are made up, so they never stop the run."""
        log.info("round %d is lost: too few nodes replied", number)

    def timing(self, number: int) -> Timing:
        return self.costs.simulated(self._simulation.profiles, self._simulation.seed, number)

    def _new_sites(self, terms: Terms) -> tuple[RemoteSites, Terms]:
        """Sites with new keys and node files, and the same terms for those keys."""
        # Nodes sync their files at every upload, which is wasted on a session that dies with us.
        folder = self._session_files.enter_context(scratch_folder(in_memory=True))
        simulation, stream = self._simulation, self._simulation.metrics
        keys = {
            name: SiteFolder.throwaway(folder / _folder(name), name) for name in simulation.data
        }
        self._workers = {
            name: SiteWorker(
                keys[name],
                data,
                states=self._states / _folder(name),
                functions=self._functions,
                plain=simulation.is_plain,
                models=self._models / _folder(name),
                plans=[simulation.plan],
                metrics=stream and stream.sender(name),
                device=simulation.device,
            )
            for name, data in simulation.data.items()
        }
        server = throwaway_server(simulation.names)
        terms = with_keys(terms, [site.public for site in keys.values()], server.public)
        return RemoteSites(self._deliver, identity=server, terms=terms), terms

    def _deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        for name, message in messages.items():
            yield name, self._workers[name].handle(message)

    def _exchange(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        for name in names:  # One at a time, as each holds the model.
            message = messages[name]
            self._kind = claimed_kind(message)
            yield from super()._exchange([name], {name: message}, tickets)
            record = self._workers[name].node.last_round
            if self._kind is Kind.TRAINING_REQUEST:
                self._validation_errors[name] = record.validation_error
                self._tell(record.doubt)
            self.costs.aggregation_seconds += aggregation_seconds(record)
            self.costs.work[name].samples += (
                record.samples_seen + VALIDATION_COST * record.validated_rows
            )

    def _tell(self, doubt: str | None) -> None:
        """A real site's operator reads it in the site's log. Here the user is the operator."""
        # An untrained model's logits may well all lie in [0, 1], so round 0 gives no cause.
        if doubt and self._round and doubt not in self._told_doubts:
            self._told_doubts.add(doubt)
            log.warning("a site warns: %s", doubt)

    def _failed(self, name: str, error: PeerError) -> None:
        cause = self._workers[name].node.last_round.error or error
        if self._kind is Kind.SUM_REQUEST and cause is not error:
            raise cause  # as the strategy's own function raised it
        where = error.where if isinstance(error, StoppedError) else ""
        raise UsageError(
            f"node {name!r} failed in round {self._round}{where}: {in_words(cause)}"
        ) from cause


def _folder(node: str) -> str:
    """A node's name is the user's text, so it never becomes a path."""
    return new_sha256(node.encode()).hexdigest()[:32]
