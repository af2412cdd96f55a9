"""What the aggregator learns from a round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._base.errors import UsageError
from .._native.vectors import FLOATS
from . import tensors, tree
from .advice import Advice
from .base import Base
from .coding import PatchEntry
from .decoder import Decoded, Decoder, WordSums
from .layout import Layout
from .patch import TensorSink


@dataclass(frozen=True)
class ResultForm:
    """What a result is poured into: the outlines of `like` and `aux_like`, and each library."""

    values: tree.Outline
    aux: tree.Outline | None
    libraries: Mapping[str, str]

    def fits(self, layout: Layout) -> bool:
        return self.libraries.keys() == layout.encodings.keys() and all(
            tensors.can_restore(str(self.libraries[name]), encoding.shape)
            for name, encoding in layout.encodings.items()
        )


class SumFacts(NamedTuple):
    """The attributes of a `Result` that do not come from the words."""

    round: int
    tag: str
    digest: bytes
    nodes: tuple[str, ...]
    upload_bytes: int


class Result:
    """The outcome of `Server.round`, `Collector.finish`, `Node.verify` or `simulate`.

    Attributes:
        mean: the weighted mean, with the structure, shapes, dtypes and array library of `like`.
            In a round with a base it is the model, not the change. None after `finish(each=...)`.
        aux: the means of the aux vars, shaped like `aux_like`, or None.
        metrics: after `Server.round`, the weighted mean of each metric that it names. One that is
            missing at some site is left out.
        total_weight: the sum of the weights.
        nodes: the names of the nodes whose uploads counted, in roster order.
        error_bounds: for each float tensor of `mean`, by name, how far it can be from the exact
            weighted mean before the cast to its dtype. Sized and noisy rounds list aux vars too.
            The bounds leave out the noise, and the scaling that goes with it.
        scales: after a sized round, what to pass to the next one as `scales=`. Each is this
            round's scale, or a fading memory of a larger one.
        skipped: after `finish(partial=True)`, the tensors that were left at their base.
        upload_bytes: what one node sent, over all exchanges of the round.
        round: the number of the request that this is the sum of.
        tag: that request's tag.
        digest: that request's digest, as `SecaggRound.digest` and `Collector.digest` give it.
    """

    def __init__(
        self,
        decoder: Decoder,
        template: ResultForm,
        facts: SumFacts,
        each: TensorSink | None,
        /,
        *,
        advise: bool = True,
    ) -> None:
        self._decoder, self._template = decoder, template
        self._encodings = decoder.layout.encodings
        self.round, self.tag, self.digest, self.nodes, self.upload_bytes = facts
        self.total_weight = decoder.weight
        if not self.total_weight and any(one.weighted for one in self._encodings.values()):
            raise UsageError(
                "the weights add up to 0, so there is no mean; some node needs a weight above 0"
            )
        self.scales: dict[str, float] = decoder.next_scales()
        self.skipped = tuple(name for name in self._encodings if self._own(name) in decoder.skipped)
        self.metrics: dict[str, float | list[float]] = {}
        self.error_bounds: dict[str, float] = {}
        self._origins: dict[str, NDArray[Any]] = {}
        advice = Advice(decoder, self.round)
        shared: dict[str, Decoded | None] = {
            one.tied_to: None for one in self._encodings.values() if one.tied_to
        }

        def mean(name: str, *, bounded: bool = True) -> Any:
            own = self._own(name)
            decoded = shared.get(own) or decoder.mean(own)
            if own in shared:
                shared[own] = decoded
            if self._encodings[name].dtype in FLOATS and bounded:
                self.error_bounds[name] = decoded.bound + decoded.dither
                if advise and name == own:
                    advice.look_at(name, decoded)
            return self._restore(name, decoded.values, self._encodings[name].dtype)

        self.mean: Any = None
        if each is None:
            self.mean = tree.rebuild(template.values, mean)
        else:
            for name in _leaf_names(template.values):
                each(name, mean(name))
        bounded = decoder.layout.changes is not None
        self.aux: Any = template.aux and tree.rebuild(
            template.aux, lambda name: mean(name, bounded=bounded)
        )
        advice.give()

    @property
    def error_bound(self) -> float:
        """The largest of `error_bounds`."""
        return max(self.error_bounds.values(), default=0.0)

    @cached_property
    def sum(self) -> Any:
        """The weighted sum, in float64 or int64; in Python integers where int64 is too narrow.

        It is decoded on first use, so a round's base must still be as it was then.
        """
        self._decoder.check_base()
        return tree.rebuild(
            self._template.values,
            lambda name: self._restore(name, *self._decoder.sum(self._own(name))),
        )

    @cached_property
    def change(self) -> Any:
        """The mean less the base, before any cast to the model's dtype.

        After `Server.round` the base is the model that was sent. Any other round that was opened
        without a base has one of zeros.

        It is float32, or float64 for tensors of float64 or of integers. A server's optimizer
        should step from this. Like `sum`, it is decoded on first use.
        """
        self._decoder.check_base()
        return tree.rebuild(
            self._template.values,
            lambda name: self._restore(
                name, *self._decoder.change(self._own(name), self._origins.get(name))
            ),
        )

    def __repr__(self) -> str:
        return f"Result(nodes={len(self.nodes)}, error_bound={self.error_bound:.3g})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the means, the sum and the change, but no way to the masked words."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"sum": self.sum, "change": self.change}

    def _own(self, name: str) -> str:
        return self._encodings[name].tied_to or name

    def _restore(self, name: str, values: NDArray[Any], dtype: str) -> Any:
        shaped = values.reshape(self._encodings[name].shape)
        return tensors.restore(shaped, dtype, self._template.libraries[name])


def measure_change_from(result: Result, model: Base) -> None:
    """For a round of fixed words, which has no base: `change` is then the mean less `model`."""
    arrays = (model.array(name).ravel() for name in model.infos)
    # By position, as such a round names a named tuple's fields in that way.
    result._origins = dict(zip(_leaf_names(result._template.values), arrays, strict=True))


def entries_of(result: Result) -> list[PatchEntry]:
    """What takes the round's base to `result.mean`, in the words of the sum."""
    model = set(model_names_of(result))
    # In the request's order, which a node's own base need not have.
    entries = (result._decoder.entry(name) for name in result._encodings if name in model)
    return [entry for entry in entries if entry is not None]


def model_names_of(result: Result) -> list[str]:
    return _leaf_names(result._template.values)


def sums_of(result: Result) -> Sequence[WordSums]:
    return result._decoder.sums


def _leaf_names(outline: tree.Outline) -> list[str]:
    kind, content, *_ = outline
    return [content] if kind == "leaf" else [n for _, child in content for n in _leaf_names(child)]
