from torch import nn


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(80, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2))
