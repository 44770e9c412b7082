"""Models so small that their updates can be worked out by hand."""

import torch
from torch import nn


class Weights(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(values))

    def forward(self):
        return self.w.float() * 1


class Table(nn.Module):
    """The same weights as the rows of a layer, which tensor parallel can cut."""

    def __init__(self, *values):
        super().__init__()
        self.rows, self.count = nn.Embedding.from_pretrained(torch.tensor(values)[:, None], freeze=False), len(values)

    @property
    def w(self):
        return self.rows.weight[:, 0]

    def forward(self):
        return self.rows(torch.arange(self.count))[:, 0].float()


def weights(engine, *values):
    return (Table if engine.name == "tp" else Weights)(*values)


def mean_of_batch(runner, batch):
    return batch.mean() + 0 * runner.model().sum()
