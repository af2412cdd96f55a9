"""What a strategy can do in a round: have the nodes train, and ask them for sums."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from .._base.checks import instance, text
from .._base.errors import UsageError
from .._torch.tensors import Tensors, cast_like, detached, shapes, tensors, under, wide_dtype
from .._values.patch_making import rounded
from ..training import TrainingRequest, TrainingResult
from ._context import RoundContext
from ._functions import NodeFunction, name_of

REMAINDER = "rounded_off/"  # in a strategy's state: its unrounded model less the global one


@dataclass(frozen=True, kw_only=True, eq=False)
class AskedSum:
    """A sum over the updates that the nodes have kept. Without `like` it has the model's shape."""

    function: NodeFunction
    tag: str
    like: Tensors | None
    send: Tensors
    weighted: bool
    as_mean: bool


class Steps(Protocol):
    """What carries out a strategy's calls."""

    def train(self, request: TrainingRequest) -> TrainingResult: ...

    def gather(self, asked: AskedSum) -> Tensors: ...


class Round:
    """One round, as its strategy sees it.

    `previous` is the global model, `trainable` names its tensors that get gradients, and `state`
    is a dict of tensors that the strategy keeps from round to round, in the checkpoint too.
    `number`, `nodes`, `history` and `cohorts` are as in the `RoundContext`.
    """

    def __init__(
        self,
        context: RoundContext,
        steps: Steps,
        request: TrainingRequest,
        *,
        cohort: tuple[str, ...],
        trainable: tuple[str, ...],
        state: dict[str, torch.Tensor],
        bits: int | None = None,
    ) -> None:
        self.number = context.round
        self.nodes = context.nodes
        self.history = context.history
        self.cohorts = context.cohorts
        self.cohort = cohort
        self.previous = detached(request.parameters)
        self.trainable = trainable
        self.state = state
        self._steps, self._request = steps, request
        self._bits, self._remainders = bits, under(REMAINDER, state)
        self._has_trained = False
        self._tags: set[str] = set()

    def train(
        self, *, aux: Tensors | None = None, upload_update: bool = True, validate: bool = False
    ) -> TrainingResult:
        """Have the cohort train, once. Afterwards `cohort` holds the nodes that replied.

        With `upload_update=False` the mean of the updates is not revealed, and the result has
        no parameters. With `validate=True` each node scores the global model and its own, for
        `update.metrics`; the result then holds the pooled scores.

        Raises:
            DropoutError: too few nodes completed the training. Uncaught, it skips the round.
            UsageError: the strategy has called it before in this round.
        """
        if self._has_trained:
            raise UsageError("a strategy calls round.train() once a round")
        instance("validate", validate, bool)
        args = replace(self._request.args, validate_global=validate, validate_local=validate)
        result = self._steps.train(
            replace(self._request, args=args, aux=aux or {}, upload_update=upload_update)
        )
        self._has_trained, self.cohort = True, result.nodes
        return result

    def mean(
        self,
        function: NodeFunction,
        *,
        tag: str | None = None,
        like: Tensors | None = None,
        send: Tensors | None = None,
        weighted: bool = True,
    ) -> dict[str, torch.Tensor]:
        """The mean of `function(update)` over the nodes, by samples if `weighted`.

        Its results have the names, shapes and dtypes of `like` (default: the model).
        `send` reaches each node as `update.received`. Each sum of a round needs its own `tag`,
        which is the function's name by default.
        """
        return dict(self._gather(function, tag, like, send, weighted, as_mean=True))

    def sum(
        self,
        function: NodeFunction,
        *,
        tag: str | None = None,
        like: Tensors | None = None,
        send: Tensors | None = None,
    ) -> dict[str, torch.Tensor]:
        """As `mean`, but the plain sum, in float64."""
        sums = self._gather(function, tag, like, send, False, as_mean=False)
        return {name: torch.as_tensor(total).double() for name, total in sums.items()}

    def rounded(self, model: Tensors) -> dict[str, torch.Tensor]:
        """The model to return for `model`, which may be in wider dtypes than `previous`.

        Under `bits` its trainable tensors move by whole words of that width, so that they reach
        the sites as a small patch. What that or a 16-bit dtype rounds off is kept in `state`, and
        is added in the next round, so that small steps add up. Other tensors are only cast.

        Raises:
            UsageError: the names or shapes are not those of `previous`.
        """
        given, base = tensors("model", model), self._request.parameters
        if shapes(given) != shapes(base):
            raise UsageError("round.rounded needs the names and shapes of round.previous")
        result = {}
        for name, before in base.items():
            if name in self.trainable and (self._bits or before.dtype != wide_dtype(before)):
                result[name] = self._round_off(name, given[name], before)
            elif given[name].dtype == before.dtype:
                result[name] = given[name]
            else:
                result[name] = cast_like(given[name], before)
        return result

    def _round_off(self, name: str, wanted: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        exact = wanted.detach().to("cpu", torch.float64) + self._remainders.get(name, 0.0)
        if self._bits:
            near: torch.Tensor = rounded({name: exact}, {name: before}, self._bits)[name]
        else:  # Through float32, as torch does on x86. On Arm it may round once, to other bits.
            near = exact.to(wide_dtype(before)).to(before.dtype)
        remainder = (exact - near).nan_to_num(0.0, 0.0, 0.0)  # An infinite entry leaves none.
        self.state[REMAINDER + name] = remainder.to(wide_dtype(before))
        return near

    def _gather(
        self,
        function: NodeFunction,
        tag: str | None,
        like: Tensors | None,
        send: Tensors | None,
        weighted: bool,
        *,
        as_mean: bool,
    ) -> Tensors:
        if not self._has_trained:
            raise UsageError("call round.train() before asking the nodes for a sum")
        if not callable(function):
            raise UsageError("a sum needs a function from a NodeUpdate to tensors")
        if tag is None:
            tag = name_of(function) or getattr(function, "__name__", "sum")
        if (tag := text("tag", tag, 64)) in self._tags:
            raise UsageError(f"this round has used the tag {tag!r}; give each sum its own")
        self._tags.add(tag)
        return self._steps.gather(
            AskedSum(
                function=function,
                tag=tag,
                like=None if like is None else tensors("like", like),
                send=tensors("send", send or {}),
                weighted=bool(weighted),
                as_mean=as_mean,
            )
        )
