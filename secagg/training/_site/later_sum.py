"""A node's side of what follows its training: later sums, and the answers to follow-ups."""

from collections.abc import Collection

from ..._native.base import Buffer
from ..._node.task import Task
from ..._parties.responder import Recalled
from ..._protocol.hybrid import OldCryptographyError
from ..._torch.tensors import detached, layout_mismatch, tensors
from .._failures import PlanError, RefusalError
from .._wire.messages import SumRequest, Upload
from .admission import check_bundled
from .attempt import Attempt
from .kept import Kept, NodeUpdate
from .resources import Resources


class NodeSum:
    """A node's part of a later sum: one of its functions, on the update that it kept."""

    def __init__(self, own: Resources, request: SumRequest) -> None:
        self.attempt = Attempt(own.name, request.round, own.gate, own.runner)
        self._own, self._request = own, request

    def run(self) -> bytes:
        stages = [
            ("check_policy", self._check_policy),
            ("load_update", self._load_update),
            ("join", self._join),
            ("compute", self._compute),
            ("protect", self._protect),
        ]
        return self.attempt.run(stages)

    def _check_policy(self) -> None:
        self._own.gate.check_channel(secure=self._request.secagg is not None)
        if self._request.function not in self._own.sums:
            raise RefusalError(
                f"the node has no function named {self._request.function!r}; its operator gives "
                "them by TrainingNode(sums=...)"
            )

    def _load_update(self) -> None:
        request = self._request
        if request.secagg is not None:  # Until then, a retry could still replace the update.
            self.attempt.wait_for_turn()
        self._kept = self._own.kept.load(request.after)
        if not self._kept.plan or self._kept.round != request.round:
            raise RefusalError("a later sum must follow the request that trained in its round")
        self._model = self._kept.model if request.like is None else {}
        if not request.packing.fits(self._model):
            raise PlanError("the sum's packing names tensors that the model lacks")
        check_bundled(request.packing, self._kept.frozen, self._own.gate)

    def _join(self) -> None:
        request, kept = self._request, self._kept
        if request.secagg is None:
            return
        task = Task(
            plan=kept.plan,
            later_sum=request.function,
            after=request.after,
            plain_means=(),
            local_noise=kept.is_private,
            count_for_study=self._own.gate.count_for_study,
        )
        model = request.binding(self._own.gate.tickets)
        base = request.packing.base_in(kept.held, self._model)
        self.attempt.join(request.secagg, task, model, base, is_trial=False)
        if (joined := self.attempt.joined) is None:  # It was answered before.
            return
        if (joined.round, joined.tag, joined.noise) != (request.round, request.sum_tag, None):
            raise RefusalError("the sum must have the request's round and tag, and no noise")

    def _compute(self) -> None:
        request, kept = self._request, self._kept
        self.attempt.begin()
        # Copies: the function may work in place.
        update = NodeUpdate(
            node=self._own.name,
            parameters=detached(kept.values),
            previous=detached(kept.model),
            samples=kept.samples,
            received=detached(request.send),
            metrics=dict(kept.metrics),
        )
        what = f"the result for tag {request.tag!r}"
        self._values = detached(tensors(what, self._own.sums[request.function](update)))
        if mismatch := layout_mismatch(self._values, request.expected(kept.model)):
            raise PlanError(f"{what} does not match like=: {mismatch}")

    def _protect(self) -> None:
        request = self._request
        values = request.packing.pack(self._values, self._model)
        upload = Upload(values, self._kept.samples if request.weighted else 1)
        self.attempt.send(upload, {}, self._keep_for_second_sum)

    def _keep_for_second_sum(self) -> None:
        request, step = self._request, self.attempt.step
        if step is not None and step.joined.bits is not None:
            kept = Kept(
                round=request.round,
                values=self._values,
                model=self._model,
                held=self._kept.held if self._model else None,
                packing=request.packing,
            )
            self._own.kept.save(step.id, kept)


def answer(own: Resources, ask: Buffer) -> bytes:
    """A second sum needs the values again, and finds them on disk."""

    def recall(request_id: str, names: Collection[str]) -> Recalled:
        kept = own.kept.load(request_id)
        if not kept.is_uploaded:
            return Recalled({}, kept.aux or None, None)
        values = kept.packing.pack(kept.values, kept.model)
        return Recalled(values, kept.aux or None, kept.packing.base_in(kept.held, kept.model))

    own.gate.check_channel(secure=True)
    try:
        return own.gate.responder().answer(ask, recall)
    except OldCryptographyError as error:  # As a refusal, it may be told to the server.
        raise RefusalError(str(error)) from None
