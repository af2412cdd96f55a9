"""The requests that a node gets and the reply that it returns."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, get_args

import torch

from ..._base.checks import instance, json_object, real, text, whole
from ..._base.errors import PeerError, UsageError
from ..._base.limits import MAX_INTEGER
from ..._codec.container import decoding, pack, unpack, unpack_views
from ..._codec.kinds import Kind
from ..._codec.wire import sha256
from ..._native.base import Buffer
from ..._torch.tensors import Tensors, pack_tensors, tensors, unpack_tensors
from ..._values.noise import Noise
from .args import JointPrivacy, TrainingArgs, privacy_from_fields
from .origin import SumOrigin, check_model_digest
from .packing import Packing

TRAIN_TAG = "train"
MAX_REASON = 2000

ReplyOutcome = Literal["ok", "refused", "aborted", "failed"]


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingRequest:
    """What the aggregator asks of a node.

    `plan` names a class that the node has or, given `source`, a class in that source.
    With `upload_update=False` the reply leaves the weights out, and the node keeps them for
    later sums. With `report=True` the result also tells how many nodes were scored, why the others
    were not, and epsilon; nodes of release 0.1 cannot read such a request.
    With `spoilable_metrics=True`, a node with rules that cannot give a score spoils the round's
    metrics, and its update still counts. Otherwise it fails the whole step. Nodes of release 0.2
    cannot read such a request.
    With `pooled_metrics=True`, nodes send counts in place of their own figures, so that built-in
    metrics are those of all their rows together. `pooled_roc_auc` turns it on. Release 0.2 cannot
    read that either. `TrainingCollector` fills in the fields after that one. A study also sets
    `model_digest`. `patch` then travels in place of `parameters`, and the node makes them from
    that and the model that it holds. `origin` comes with a patch that is a round's own sum.

    The plan sees `model_args` with the keys of every mapping sorted, as the digest covers them.

    Raises:
        UsageError: a field has the wrong type, or `model_args` holds more than JSON values.
    """

    round: int
    plan: str
    parameters: Tensors = field(repr=False)
    source: str | None = field(default=None, repr=False)
    model_args: Mapping[str, Any] = field(default_factory=dict)
    args: TrainingArgs = field(default_factory=TrainingArgs)
    aux: Tensors = field(default_factory=dict, repr=False)
    train: bool = True
    upload_update: bool = True
    report: bool = False
    spoilable_metrics: bool = False
    pooled_metrics: bool = False
    state_id: str | None = None
    states: Mapping[str, str] = field(default_factory=dict, repr=False)
    packing: Packing = field(default_factory=Packing, repr=False)
    secagg: bytes | None = field(default=None, repr=False)
    model_digest: str | None = field(default=None, repr=False)
    patch: Buffer = field(default=b"", repr=False)
    origin: SumOrigin | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "round", whole("round", self.round))
        text("plan", self.plan)
        tensors("parameters", self.parameters)
        tensors("aux", self.aux)
        instance("args", self.args, TrainingArgs)
        instance("train", self.train, bool)
        instance("upload_update", self.upload_update, bool)
        instance("report", self.report, bool)
        instance("spoilable_metrics", self.spoilable_metrics, bool)
        instance("pooled_metrics", self.pooled_metrics, bool)
        instance("states", self.states, Mapping)
        for node, state_id in self.states.items():
            text(f"the state id of {text('a node', node)!r}", state_id)
        instance("packing", self.packing, Packing)
        digest = self.model_digest
        if digest is not None:
            check_model_digest(digest)
        if self.origin is not None:
            instance("origin", self.origin, SumOrigin)
        awaits_model = digest is not None and not self.parameters
        if not awaits_model and not self.packing.fits(self.parameters):
            raise UsageError("the request's packing names tensors that its parameters lack")
        object.__setattr__(self, "model_args", json_object("model_args", self.model_args))
        if self.source is not None:
            instance("source", self.source, str)
        if self.state_id is not None:
            text("state_id", self.state_id)
        if self.secagg is not None:
            instance("secagg", self.secagg, bytes)

    def to_bytes(self) -> bytes:
        own: dict[str, Any] = {"state_id": self.state_id, "secure": self.secagg is not None}
        if self.origin is not None:  # It is no setting, as it comes only with some nodes' patches.
            own["origin"] = asdict(self.origin)
        return pack(
            Kind.TRAINING_REQUEST,
            _settings(self) | own,
            pack_tensors(self.parameters) if self.model_digest is None else self.patch,
            pack_tensors(self.aux),
            self.secagg or b"",
            version=_oldest_version(self),
        )

    @classmethod
    def from_bytes(cls, message: Buffer) -> "TrainingRequest":
        with decoding("the training request", PeerError):
            values, (model, aux, secagg) = unpack_views(Kind.TRAINING_REQUEST, message)
            is_patch = "model_digest" in values
            args, secure = values.pop("args"), values.pop("secure")
            privacy, packing = args.pop("privacy"), Packing(**values.pop("packing", {}))
            if (origin := values.pop("origin", None)) is not None:
                origin = SumOrigin(origin["model_digest"], Packing(**origin["packing"]))
            return cls(
                **values,
                origin=origin,
                args=TrainingArgs(
                    **args, privacy=None if privacy is None else privacy_from_fields(privacy)
                ),
                parameters={} if is_patch else unpack_tensors(bytes(model)),
                patch=model if is_patch else b"",
                aux=unpack_tensors(bytes(aux)),
                packing=packing,
                secagg=bytes(secagg) if secure else None,
            )


def _settings(request: TrainingRequest) -> dict[str, Any]:
    names = ("round", "plan", "source", "model_args", "train", "upload_update")
    return {
        **{name: getattr(request, name) for name in names},
        **_additions(request),
        "args": asdict(request.args),
    }


def _additions(request: TrainingRequest) -> dict[str, Any]:
    """The fields that version 1 lacks. Each is written only where it is set."""
    packing = None if request.packing == Packing() else asdict(request.packing)
    added = {
        "report": request.report,
        "states": dict(request.states),
        "packing": packing,
        "spoilable_metrics": request.spoilable_metrics,
        "pooled_metrics": request.pooled_metrics,
        "model_digest": request.model_digest,
    }
    return {name: value for name, value in added.items() if value}


def _oldest_version(request: TrainingRequest) -> int:
    if request.spoilable_metrics or request.pooled_metrics or request.model_digest is not None:
        return 3
    return 2 if _additions(request) or isinstance(request.args.privacy, JointPrivacy) else 1


def binding(request: TrainingRequest, tickets: bytes = b"") -> dict[str, Any]:
    """What all nodes of a sum must have seen alike.

    The settings count too: with a tiny learning rate for all nodes but one, the sum would
    show that node's update. A model's digest is among the settings, and stands for its tensors.
    """
    return {
        "parameters": dict(request.parameters) if request.model_digest is None else {},
        "aux": dict(request.aux),
        "settings": pack(Kind.TRAINING_REQUEST, _settings(request)),
        **({"tickets": tickets} if tickets else {}),
    }


def joint_noise(request: TrainingRequest) -> Noise | None:
    """The sum's noise, if the request is a step of joint DP-SGD."""
    privacy = request.args.privacy
    if not request.train or not isinstance(privacy, JointPrivacy):
        return None
    return Noise(privacy.noise_multiplier, privacy.max_grad_norm, max_rows=privacy.max_rows)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SumRequest:
    """Asks for `function` of the update that a node trained under the request named `after`.

    `like` gives each result's dtype and shape; None stands for the model's.
    """

    round: int
    after: str
    function: str
    tag: str
    weighted: bool
    like: Mapping[str, tuple[str, tuple[int, ...]]] | None
    packing: Packing
    send: Tensors
    secagg: bytes | None = None

    def __post_init__(self) -> None:
        whole("round", self.round)
        for name in ("after", "function", "tag"):
            text(name, getattr(self, name))
        instance("weighted", self.weighted, bool)
        self.expected({})

    def expected(self, model: Tensors) -> Tensors:
        """Tensors with the names, shapes and dtypes that the function must return."""
        if self.like is None:
            return model
        return {
            name: torch.empty(shape, dtype=vars(torch)[dtype], device="meta")
            for name, (dtype, shape) in self.like.items()
        }

    @property
    def sum_tag(self) -> str:
        return f"sum/{self.tag}"

    def binding(self, tickets: bytes) -> dict[str, Any]:
        """What all nodes of the sum must have seen alike."""
        settings = pack(Kind.SUM_REQUEST, self._settings(), tickets)
        return {"send": dict(self.send), "settings": settings}

    def to_bytes(self) -> bytes:
        return pack(Kind.SUM_REQUEST, self._settings(), pack_tensors(self.send), self.secagg or b"")

    @classmethod
    def from_bytes(cls, message: Buffer) -> "SumRequest":
        with decoding("the request for a later sum", PeerError):
            values, (send, secagg) = unpack(Kind.SUM_REQUEST, message)
            packing = Packing(**values.pop("packing"))
            return cls(**values, packing=packing, send=unpack_tensors(send), secagg=secagg or None)

    def _settings(self) -> dict[str, Any]:
        names = ("round", "after", "function", "tag", "weighted", "like")
        return {**{name: getattr(self, name) for name in names}, "packing": asdict(self.packing)}


def plain_id(request: TrainingRequest) -> str:
    """What names a plain request, which has no digest."""
    return sha256(pack(Kind.TRAINING_REQUEST, _settings(request))).hex()


@dataclass(frozen=True, repr=False, eq=False)
class Upload:
    """A node's share of one aggregation: `values` count by `weight`, `aux` as a plain mean."""

    values: dict[str, torch.Tensor]
    weight: int
    aux: dict[str, torch.Tensor] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """The upload in the clear, for a round without secure aggregation."""
        blobs = pack_tensors(self.values), pack_tensors(self.aux)
        return pack(Kind.TRAINING_UPLOAD, {"weight": self.weight}, *blobs)

    @classmethod
    def from_bytes(cls, message: bytes) -> "Upload":
        with decoding("the plain upload", PeerError):
            header, (values, aux) = unpack(Kind.TRAINING_UPLOAD, message)
            weight = whole("weight", header["weight"])
            return cls(unpack_tensors(values), weight, unpack_tensors(aux))


@dataclass(frozen=True, kw_only=True)
class TrainingReply:
    """A node's answer: an upload, or the step at which it stopped and why.

    An upload comes with a `reason` if the node was not scored. `epsilon` is the privacy that the
    node has spent so far, and `rows` its training rows, which it tells under joint DP-SGD only.
    """

    node: str
    round: int
    outcome: ReplyOutcome = "ok"
    step: str | None = None
    reason: str | None = None
    state_id: str | None = None
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    epsilon: float | None = None
    rows: int | None = None
    upload: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        text("node", self.node)
        whole("round", self.round)
        real("wall_seconds", self.wall_seconds)
        real("cpu_seconds", self.cpu_seconds)
        if self.epsilon not in (None, math.inf):
            real("epsilon", self.epsilon)
        if self.rows is not None:
            whole("rows", self.rows, 0, MAX_INTEGER)
        instance("upload", self.upload, bytes)
        if self.outcome not in get_args(ReplyOutcome):
            raise UsageError(f"outcome must be one of {get_args(ReplyOutcome)}")
        for name in ("step", "reason", "state_id"):
            if getattr(self, name) is not None:
                text(name, getattr(self, name), MAX_REASON if name == "reason" else 256)

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"

    def to_bytes(self) -> bytes:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        upload = values.pop("upload")
        newer = {name: values.pop(name) for name in ("epsilon", "rows")}
        added = {name: value for name, value in newer.items() if value is not None}
        if self.epsilon == math.inf:
            added["epsilon"] = "infinite"  # JSON has no such number.
        return pack(Kind.TRAINING_REPLY, values | added, upload, version=2 if added else 1)

    @classmethod
    def from_bytes(cls, message: bytes) -> "TrainingReply":
        with decoding("the training reply", PeerError):
            values, (upload,) = unpack(Kind.TRAINING_REPLY, message)
            if values.get("epsilon") == "infinite":
                values["epsilon"] = math.inf
            return cls(**values, upload=upload)
