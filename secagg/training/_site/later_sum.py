"""A node's side of what follows its training: later sums, and the answers to follow-ups."""

from ..._codec.kinds import Kind, expect
from ..._codec.wire import as_bytes
from ..._node.guard import Task
from ..._protocol.header import Header
from .._failures import PlanError, RefusalError
from .._tensors import detached, layout_mismatch, tensors
from .._wire.messages import SumRequest, TrainingReply, Upload
from .admission import check_bundled
from .kept import Kept, NodeUpdate
from .resources import Resources
from .steps import Attempt


class LaterSum:
    """One of the node's functions, on the update that it kept."""

    def __init__(self, own: Resources, request: SumRequest) -> None:
        self.attempt = Attempt(own.name, request.round, own.gate, own.runner)
        self._own, self._request = own, request
        self._upload = b""

    def run(self) -> TrainingReply:
        steps = [
            ("check_policy", self._check_policy),
            ("load_update", self._load_update),
            ("join", self._join),
            ("compute", self._compute),
            ("protect", self._protect),
        ]
        return self.attempt.run(steps, lambda ok: {"upload": self._upload} if ok else {})

    def _check_policy(self) -> None:
        self._own.gate.check_channel(secure=self._request.secagg is not None)
        if self._request.function not in self._own.sums:
            raise RefusalError(
                f"the node has no function named {self._request.function!r}; its operator gives "
                "them by TrainingNode(sums=...)"
            )

    def _load_update(self) -> None:
        request = self._request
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
        )
        model, base = request.binding(self._own.gate.tickets), request.packing.base(self._model)
        joined = self.attempt.join(request.secagg, task, model, base).joined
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
        request, admitted = self._request, self.attempt.admitted
        values = request.packing.pack(self._values, self._model)
        upload = Upload(values, self._kept.samples if request.weighted else 1)
        self._upload = upload.sealed(self.attempt.joined, self._own.runner.check_abort)
        if admitted is not None and admitted.joined.bits is not None:
            kept = Kept(
                round=request.round, values=self._values, model=self._model, packing=request.packing
            )
            self._own.kept.save(admitted.id, kept)


def answer(own: Resources, ask: bytes) -> bytes:
    """A second sum needs the values again, and finds them on disk."""
    own.gate.check_channel(secure=True)
    party = own.gate.party()
    if expect(ask)[0] is not Kind.SECOND_SUM_ASK:
        return party.answer(ask)
    kept = own.kept.load(Header.parse(as_bytes(ask), Kind.SECOND_SUM_ASK).digest.hex())
    if not kept.is_uploaded:
        return party.answer(ask, values={}, aux=kept.aux or None)
    values, base = kept.packing.pack(kept.values, kept.model), kept.packing.base(kept.model)
    return party.answer(ask, values=values, aux=kept.aux or None, base=base)
