"""The model and its training, on made-up data. Nothing here knows of secure aggregation."""

import torch
from torch import nn


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 1))


def train(model: nn.Module, site: int) -> tuple[int, float]:
    """Train for an epoch on the site's data. Return its sample count and the last loss."""
    inputs = torch.randn(40 * site, 64, generator=torch.Generator().manual_seed(site))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in inputs.split(20):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.mean(dim=1, keepdim=True))
        loss.backward()
        optimizer.step()
    return len(inputs), loss.item()
