"""The server's side of a study's training: its sessions, its rounds, and what it saves when."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..._base.checks import quoted
from ..._base.errors import DropoutError, UsageError
from ..._torch.tensors import copies_of
from ...federation import Everyone, ExperimentResult, RemoteSites, RoundContext
from ...federation._checkpoint import BEST, CHECKPOINT, LAST, Checkpoint
from ...federation._clock import WEEK
from ...federation._history import RunHistory
from ...federation._network import Network
from ...federation._result import EPSILON, build_result
from ...federation._run import RoundLoop, RunOptions
from ...federation._scoring import Scorer
from ...training import TrainingArgs, TrainingRequest
from ...training._api import ServerPlan
from ..progress import Progress
from ..state import TRAINING, StudyState
from ..tables import run_folder
from .course import MODEL, OPTIMIZER, STRATEGY, Course, counted_after, snapshot_of
from .network import PinnedNetwork
from .plan_source import plan_class

log = logging.getLogger("secagg.study")

FILES = (BEST, LAST, CHECKPOINT, *run_folder.FILES)  # in the folder of a run that trains
# The roles of the saved states.
SIGNED, PENDING, BEST_STATE = "signed", "pending", "best"


def run_training(
    course: Course, source: bytes | None, sites: RemoteSites, out: Path
) -> ExperimentResult:
    """Train to the end, from wherever `out` has got to. `source` is the plan's file."""
    progress = Progress(out, course.terms, TRAINING)
    with plan_class(course.training, source) as kind, progress.locked():
        progress.load()
        server = PinnedServer(course, course.build(kind), sites, progress)
        try:
            server.run()
        except (Exception, KeyboardInterrupt):
            if len(progress.notes.get("rows", ())) > 1:  # The study may never be able to go on.
                server.write_results(out)
            raise
        return server.write_results(out)


class PinnedServer:
    def __init__(
        self, course: Course, plan: ServerPlan, sites: RemoteSites, progress: Progress
    ) -> None:
        self._course, self._plan, self._sites, self._progress = course, plan, sites, progress
        training = self._training = course.training
        scorer = Scorer if training.noise is None else _NoScores
        self._scorer = scorer(plan, training.args.metrics[0], None, private=False)
        if not progress.exists:
            first = snapshot_of(plan.first_model)
            if training.check_model and first.digest.hex() != course.first_model:
                raise UsageError(
                    "the plan and the seed give another first model here than the terms name; make "
                    "the terms on this machine. Its init_model must give the same model each time"
                )
            state = course.first_state(first)
            notes = {"rows": [], "best_round": 0, "signatures": {}, "tries": 0, "is_over": False}
            progress.save({SIGNED: state, BEST_STATE: state}, lacking=[], **notes)

    def run(self) -> None:
        """A node answers each round once a session, so another try takes a new session."""
        lost_at, notes = None, self._progress.notes
        if notes["is_over"] and notes["lacking"] and self._course.calibrates:
            self._share_last_model_again()
        while not self._progress.notes["is_over"]:
            network = PinnedNetwork(self._sites, self._course, self._count_try)
            try:
                with network:
                    self._run_session(network)
                self._progress.save({}, is_over=True)
            except DropoutError as error:
                # Tries are few. None is spent on what only an operator can mend.
                rounds = len(self._progress.notes["rows"])
                if network.has_stopped_site or lost_at == rounds:
                    advice = "Mend that, and run the study again"
                    raise DropoutError(f"{error}. {advice}", error.pending) from None
                lost_at = rounds
                log.warning("round %d is tried again: %s", rounds, error)

    def write_results(self, out: Path) -> ExperimentResult:
        course, training = self._course, self._training
        state = self._saved(SIGNED)
        run, is_private = self._checkpoint(state), training.noise is not None
        run.save_models(out)
        result = build_result(
            run,
            tuple(training.args.metrics),
            WEEK,
            maximize=self._scorer.maximize,
            private=is_private,
        )
        if course.features is not None:
            preprocessing = course.preprocessing(state)
            run_folder.write_features(out, preprocessing)
            result = run_folder.in_label_units(result, preprocessing.label_scale)
        if not is_private:
            run_folder.write_scores(out, result)
        return result

    def _count_try(self) -> None:
        """A try that is lost spends privacy too."""
        if self._training.noise is not None:
            self._progress.save({}, tries=self._progress.notes["tries"] + 1)

    def _run_session(self, network: PinnedNetwork) -> None:
        course, progress = self._course, self._progress
        first, rounds = len(progress.notes["rows"]), self._training.rounds
        state = self._resume(network, first)
        if course.round_of(state) < 0:
            log.info("scaling the columns")
            result, patch = network.prepare()
            state = course.after_preparing(state, result.sum)
            progress.save({PENDING: state})
            network.publish(state, patch=patch if self._training.check_model else None)
        run = self._checkpoint(state)
        loop = PinnedLoop(
            self._options(), self._plan, self._scorer, run, network, course, progress, state
        )
        for number in range(first, rounds + 1):
            loop.step(number)
            self._confirm(network, loop.current, run)
            log.info("%s", self._in_words(run, loop.current))
        self._share_last_model(network)

    def _share_last_model(self, network: PinnedNetwork) -> None:
        lacking = network.share_with_all(self._training.rounds + 1)
        self._progress.save({}, lacking=lacking)
        if lacking:
            log.warning("%s did not get the last model", quoted(lacking))

    def _share_last_model_again(self) -> None:
        """The calibration needs it at every site, and names those that still lack it."""
        network = PinnedNetwork(self._sites, self._course, self._count_try)
        with suppress(DropoutError), network:
            self._resume(network, self._training.rounds + 1)
            self._share_last_model(network)

    def _resume(self, network: PinnedNetwork, number: int) -> StudyState:
        """Go on from the pending state if a site has taken it, and else from the signed one.

        The pending one stays on disk until a new try replaces it, as a silent site may hold it.
        """
        network.connect(number)
        network.ask_for_states()
        state = self._progress.state(PENDING)
        if state is not None and (network.signatures(state) or not self._training.check_model):
            network.publish(state)
        else:
            state, stored = self._saved(SIGNED), self._progress.notes["signatures"]
            network.publish(
                state, signatures={n: bytes.fromhex(each) for n, each in stored.items()}
            )
        network.share()
        network.check_enough()
        return state

    def _confirm(self, network: PinnedNetwork, state: StudyState, run: Checkpoint) -> None:
        """A round is done once a site has signed its state, as any other can then catch up."""
        needs_signature = self._course.needs_signature(state)
        if needs_signature and not network.signatures(state):
            network.share()
        signatures = {name: each.hex() for name, each in network.signatures(state).items()}
        if needs_signature and not signatures:
            network.check_enough()
            raise DropoutError(f"no site has taken the model of round {len(run.rows) - 1}")
        states = {SIGNED: state, PENDING: None}
        if run.best_round == len(run.rows) - 1:
            states[BEST_STATE] = state
        self._progress.save(states, rows=run.rows, best_round=run.best_round, signatures=signatures)

    def _saved(self, role: str) -> StudyState:
        state = self._progress.state(role)
        assert state is not None
        return state

    def _checkpoint(self, state: StudyState) -> Checkpoint:
        """What a `RoundLoop` works on. It is never saved in this form."""
        notes = self._progress.notes
        return Checkpoint(
            {},
            RunHistory(1),
            self._model_in(state),
            best_parameters=self._model_in(self._saved(BEST_STATE)),
            strategy_state=copies_of(state.part(STRATEGY)),
            optimizer_state=copies_of(state.part(OPTIMIZER)),
            rows=list(notes["rows"]),
            best_round=notes["best_round"],
            state_ids=dict(state.facts["counted"]),
            scales=dict(state.facts["scales"]),
        )

    def _model_in(self, state: StudyState) -> dict[str, torch.Tensor]:
        tensors = copies_of(state.part(MODEL))
        return {name: tensors[name] for name in self._plan.first_model}

    def _options(self) -> RunOptions:
        course, training = self._course, self._training
        return RunOptions(
            nodes=self._sites.names,
            model_args=course.model_args,
            args=course.args(),
            strategy=training.strategy,
            selection=Everyone(),
            hyperparameters=None,
            terms=course.terms,
            bits=training.bits,
            noise=course.noise,
            time_limit=math.inf,
            seed=training.seed,
        )

    def _in_words(self, run: Checkpoint, state: StudyState) -> str:
        row, metric = run.rows[-1], self._scorer.metric
        words = f"round {len(run.rows) - 1} of {self._training.rounds} is done"
        if row["nodes"]:
            words += f", by {row['nodes']} of {len(self._sites.names)} sites"
        scale = self._course.preprocessing(state).label_scale if self._course.features else 1.0
        if metric in row:
            words += f"; {metric} {row[metric] * run_folder.label_factor(metric, scale):.4g}"
        if EPSILON in row and self._training.noise is not None:
            words += f"; epsilon {row[EPSILON]:.4g} at delta {self._training.noise.delta:g}"
        return words


class PinnedLoop(RoundLoop):
    """Saves each new state, and only then lets it go out.

    Attributes:
        current: the study's latest state. It may be that of a round that has yet to be scored.
    """

    def __init__(
        self,
        options: RunOptions,
        plan: ServerPlan,
        scorer: Scorer,
        run: Checkpoint,
        network: PinnedNetwork,
        course: Course,
        progress: Progress,
        state: StudyState,
    ) -> None:
        super().__init__(options, plan, scorer, run, network)
        self._pinned, self._course, self._progress, self.current = network, course, progress, state

    def _args(self, context: RoundContext) -> TrainingArgs:
        return self._course.args(context.round)

    def _spent(self) -> dict[str, float]:
        """This study's own epsilon. A site tells its total over all studies, at its own delta."""
        noise, tries = self._course.training.noise, self._progress.notes["tries"]
        if noise is None or not tries:
            return {}
        return {EPSILON: noise.epsilon_after(self._course.multiplier, tries)}

    def _train(self, number: int) -> tuple[Checkpoint, dict[str, float]]:
        course, progress = self._course, self._progress
        if course.round_of(self.current) == number:  # It trained before the server was restarted.
            cohort, row = progress.notes["trained"]
            return replace(self._state, cohorts={number: tuple(cohort)}), row
        after, row = super()._train(number)
        patch = None
        if course.training.check_model:
            result, patch = self._pinned.last_training()
            after.state_ids = counted_after(self.current, result.nodes, result.digest)
        self.current = course.after_training(
            self.current,
            snapshot_of(self._model.with_values(after.parameters)),
            after.strategy_state,
            {"scales": after.scales, "counted": after.state_ids},
            after.optimizer_state,
        )
        row = {name: value for name, value in row.items() if math.isfinite(value)}
        progress.save({PENDING: self.current}, trained=[after.cohorts[number], row])
        self._pinned.publish(self.current, patch=patch)
        return after, row


class _NoScores(Scorer):
    def score(
        self,
        network: Network,
        request: TrainingRequest,
        nodes: Sequence[str],
        state_ids: Mapping[str, str],
    ) -> tuple[dict[str, float], dict[str, float]]:
        return {}, {"scored_nodes": 0, "scored_rows": 0}
