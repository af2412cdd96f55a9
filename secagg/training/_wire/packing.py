"""How a model's tensors become the values of a sum, and how the sum becomes a model again."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch

from ..._base.checks import instance, text
from ..._base.errors import UsageError
from ..._torch.tensors import Parameters, Tensors, cast_like, difference, wide_dtype
from ..._values.base import Base, Snapshot

# "exact" sends values; "sized" and "noised" send changes; "joint" sends a sum of gradients.
Mode = Literal["exact", "sized", "noised", "joint"]

SMALL = 256  # A sized round sends tensors up to this size whole, changed or not.
EXTREME = 2.0**29  # Just under 1e9, the mildest value in common use for "minus infinity".
PLAIN_EXTREME = 1e280  # Times any weight, this still fits a float64.
_FILLER = 1  # With zeros a mask would be all zero, and look lost to rounding.
_BUNDLE, _UNCHANGED = "secagg/frozen/", "secagg/unchanged/"


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The aggregator chooses it, and the request binds it. The default changes nothing.

    `tied` names travel under their first name. `fixed` tensors do not travel. `bundled` ones are
    small and frozen: joined into one large tensor, they cost one size while none changes.
    `extreme` tensors hold entries that no sum can hold, such as a mask's minus infinity.
    """

    mode: Mode = "exact"
    tied: Mapping[str, str] = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    bundled: tuple[str, ...] = ()
    extreme: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise UsageError(f"a packing's mode must be one of {get_args(Mode)}")
        instance("tied", self.tied, dict)
        for name in ("fixed", "bundled", "extreme"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if self.mode in ("noised", "joint") and (self.bundled or self.extreme):
            # Their fillers and flags would pass the bound to which rows were clipped.
            raise UsageError("a packing with noise has no bundled or extreme tensors")
        for name in self._names():
            text("a tensor's name", name, 2**16)

    @classmethod
    def choose(cls, model: Tensors, mode: Mode, *, secure: bool) -> "Packing":
        known = model if isinstance(model, Parameters) else Parameters({}, tied=_ties(model))
        tied = {} if mode == "exact" else known.tied
        tied = {name: first for name, first in tied.items() if name in model and first in model}
        own = {name: each for name, each in model.items() if name not in tied}
        if mode in ("noised", "joint"):
            # Noise would spoil what no node trains.
            fixed = {*known.frozen, *(known.buffers if mode == "joint" else ())}
            buffers = known.buffers if known is model else own
            fixed |= {name for name in buffers if name in own and _holds(own[name], EXTREME)}
            return cls(mode=mode, tied=tied, fixed=tuple(name for name in own if name in fixed))
        limit = EXTREME if secure else PLAIN_EXTREME
        extreme = tuple(name for name, each in own.items() if _holds(each, limit))
        # Release 0.2 takes only parameters for frozen, and under rules refuses any other bundle.
        frozen = set(known.frozen).difference(extreme, known.buffers) if mode == "sized" else ()
        small = tuple(name for name in own if name in frozen and own[name].numel() <= SMALL)
        return cls(mode=mode, tied=tied, bundled=small, extreme=extreme)

    @classmethod
    def agreed(cls, model: Parameters, mode: Mode) -> "Packing":
        """As `choose`, but the same on every party, in whatever order it holds the tensors."""
        return cls.choose(model.with_values(dict(sorted(model.items()))), mode, secure=True)

    def fits(self, model: Tensors) -> bool:
        return all(name in model for name in self._names())

    def base(self, model: Tensors) -> dict[str, torch.Tensor] | None:
        """What the changes are measured from, if changes are sent."""
        return self.pack(model, model) if model and self.mode in ("sized", "noised") else None

    def base_in(self, snapshot: Snapshot | None, model: Tensors) -> Base | Tensors | None:
        """As `base`. If `model` is views of a `snapshot`, its tensors are not hashed again."""
        base = self.base(model)
        return base if base is None or snapshot is None else snapshot.base_for(base)

    def pack(self, values: Tensors, model: Tensors) -> dict[str, torch.Tensor]:
        """What a node sends for `values`, given the `model` that it received."""
        apart = {*self.tied, *self.fixed, *self.bundled}
        packed = {name: each for name, each in values.items() if name not in apart}
        for bundle, names in self._bundles(model).items():
            parts = [values[name].reshape(-1) for name in names]
            packed[bundle] = torch.cat([*parts, parts[0].new_zeros(SMALL + 1)])
        for name in self.extreme:
            places = _extreme(model[name])
            own, given = values[name][places], model[name][places]
            unchanged = bool(((own == given) | (own.isnan() & given.isnan())).all())
            packed[name] = values[name].masked_fill(places & unchanged, _FILLER)
            packed[_UNCHANGED + name] = torch.tensor(float(unchanged), dtype=torch.float64)
        return packed

    def unpack(self, total: Tensors, model: Tensors) -> dict[str, torch.Tensor]:
        """The model's tensors from a mean, or a sum, of what `pack` gave."""
        found = self.unpack_shared(total, model)
        return found | {name: found[name].clone() for name in (*self.fixed, *self.tied)}

    def unpack_shared(self, total: Tensors, model: Tensors) -> dict[str, torch.Tensor]:
        """As `unpack`, but fixed tensors are those of `model`, and tied ones share their memory."""
        found = self._unbundled(total, model)
        for name in self.extreme:
            if share := float(found[_UNCHANGED + name]):  # of the nodes that sent the filler
                left_out = (model[name].double() - _FILLER).masked_fill(~_extreme(model[name]), 0)
                found[name] = cast_like(found[name] + share * left_out, found[name])
        found |= {name: model[name] for name in self.fixed}
        found |= {name: found[first] for name, first in self.tied.items()}
        return {name: found[name] for name in model}

    def unpack_change(
        self, change: Tensors, model: Tensors, mean: Tensors
    ) -> dict[str, torch.Tensor]:
        """As `unpack`, for the change from `model`. `mean` is what `unpack` gave."""
        found = self._unbundled(change, model)
        for name in self.extreme:  # Fillers stood in those places.
            moved = difference(mean[name], model[name]).to(found[name].dtype)
            found[name] = moved.where(_extreme(model[name]), found[name])
        found |= {n: torch.zeros_like(model[n], dtype=wide_dtype(model[n])) for n in self.fixed}
        found |= {name: found[first].clone() for name, first in self.tied.items()}
        return {name: found[name] for name in model}

    def names_in(self, packed: Iterable[str], model: Tensors) -> tuple[str, ...]:
        """The model's tensors that travel in the `packed` ones."""
        bundles = self._bundles(model)
        names = {name for each in packed for name in bundles.get(each, [each])}
        return tuple(name for name in model if self.tied.get(name, name) in names)

    def _names(self) -> tuple[str, ...]:
        return (*self.tied, *self.tied.values(), *self.fixed, *self.bundled, *self.extreme)

    def _unbundled(self, packed: Tensors, model: Tensors) -> dict[str, torch.Tensor]:
        found = dict(packed)
        for bundle, names in self._bundles(model).items():
            parts = torch.split(
                found[bundle], [*(model[name].numel() for name in names), SMALL + 1]
            )
            for name, part in zip(names, parts, strict=False):
                found[name] = part.reshape(model[name].shape).clone()
        return found

    def _bundles(self, model: Tensors) -> dict[str, list[str]]:
        bundles: dict[str, list[str]] = {}
        for name in self.bundled:
            bundles.setdefault(f"{_BUNDLE}{model[name].dtype}", []).append(name)
        return bundles


def _ties(model: Tensors) -> dict[str, str]:
    """The ties that a `state_dict` shows: the same memory under two names."""
    first: dict[object, str] = {}
    found = {
        name: first.setdefault((each.data_ptr(), each.dtype, each.shape, each.stride()), name)
        for name, each in model.items()
        if each.numel()
    }
    return {name: other for name, other in found.items() if name != other}


def _holds(tensor: torch.Tensor, limit: float) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return not all(math.fabs(end) < limit for end in torch.aminmax(tensor.detach()))


def _extreme(tensor: torch.Tensor) -> torch.Tensor:
    return ~(tensor.double().abs() < EXTREME)
