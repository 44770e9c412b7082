"""A module of the user's, whose state a script changes after the import."""

import os

from torch import nn

SCALE = 1.0
RANK = int(os.environ.get("RANK", 0))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
GAINS = {}
FILTER = nn.Linear(4, 4).requires_grad_(False)  # each import draws other weights


def shift(x):
    return x


class Registered(nn.Linear):
    temperature = 1.0

    def __init__(self, gain):
        super().__init__(4, 4)
        GAINS[type(self)] = gain

    def forward(self, x):
        return shift(FILTER(super().forward(x))) * GAINS.get(type(self), 1.0) * SCALE / self.temperature
