"""A job so small that one process is the fastest."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt

pt.add_arguments(argparse.ArgumentParser(description=__doc__)).parse_args()
x = torch.randn(32_000, 64, generator=torch.Generator().manual_seed(0))
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
pt.SupervisedRunner(num_epochs=5).train(
    model=model,
    criterion=nn.CrossEntropyLoss(),
    optimizer=torch.optim.Adam(model.parameters(), 1e-3),
    loaders={"train": DataLoader(TensorDataset(x, x[:, :10].argmax(1)), 32, shuffle=True)},
)
