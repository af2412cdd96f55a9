"""Adds up rows' gradients, each scaled down to a bound on its norm.

All of this is in float64, whatever the model's dtype. A factor or a product that was rounded to
16 bits could leave a row well above the bound.
"""

from dataclasses import dataclass

import torch

Gradient = dict[str, torch.Tensor]

# Squares below 1e-308 underflow. This is above the norm of all that they can add up to.
LOST_IN_A_NORM = 1e-150
# A longer gradient counts as not finite; its squares are about to overflow. The bound is at least
# 1e-30, so a factor is above 1e-181. A subnormal one, below 1e-308, could round up to its double.
LARGEST_NORM = 1e150
# Keeps the rounding of a norm and of the products from taking a clipped row above the bound.
ROUNDING_MARGIN = 1 - 2**-30


@dataclass(repr=False)
class ClippedSum:
    """`gradient` is in float64. The other fields get no noise, and must stay on the node."""

    gradient: Gradient
    rows: int = 0
    loss: float = 0.0

    @classmethod
    def of_no_rows(cls, like: Gradient) -> "ClippedSum":
        return cls({name: _float64(torch.zeros_like(each)) for name, each in like.items()})

    def add(self, gradients: Gradient, losses: torch.Tensor, bound: float) -> None:
        """Add the rows along the first axis. One whose gradient is not finite is left out."""
        flat = {name: _float64(each).reshape(len(losses), -1) for name, each in gradients.items()}
        norms_by_tensor = [torch.linalg.vector_norm(each, dim=1) for each in flat.values()]
        norms = torch.linalg.vector_norm(torch.stack(norms_by_tensor), dim=0)
        usable = norms <= LARGEST_NORM  # False for NaN
        if not usable.all():  # A factor of zero would not do, as zero times NaN is NaN.
            flat = {name: each[usable] for name, each in flat.items()}
        factors = (ROUNDING_MARGIN * bound / (norms[usable] + LOST_IN_A_NORM)).clamp(max=1)
        for name, each in flat.items():
            self.gradient[name] += (factors @ each).view(self.gradient[name].shape)
        self.rows += len(factors)
        self.loss += float(_float64(losses)[usable].sum())


def _float64(tensor: torch.Tensor) -> torch.Tensor:
    """Apple's GPUs have no such type."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
