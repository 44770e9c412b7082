"""A GAN whose two updates alternate, as manual steps. It learns a cloud of points around (2, -1).

python examples/by_feature/gan.py --engine=ddp
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import powertrain as pt

CENTRE, SPREAD, NOISE = torch.tensor([2.0, -1.0]), 0.5, 4


class Cloud(Dataset):
    """Real points, each with noise for the generator. Noise that comes with the data is the same on every engine."""

    def __init__(self, count: int) -> None:
        self.points, self.noise = CENTRE + SPREAD * torch.randn(count, 2), torch.randn(count, NOISE)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.points[index], self.noise[index]


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, outputs))


class GAN(pt.Runner):
    num_epochs = 10

    def get_loaders(self) -> dict[str, DataLoader]:
        return {"train": DataLoader(Cloud(4096), batch_size=64, shuffle=True)}

    def get_model(self) -> dict[str, nn.Module]:
        return {"generator": network(NOISE, 2), "critic": network(2, 1)}

    def get_optimizer(self, model: dict[str, nn.Module]) -> dict[str, torch.optim.Optimizer]:
        rates = {"generator": 1e-3, "critic": 1e-2}
        return {name: torch.optim.Adam(model[name].parameters(), lr, betas=(0.5, 0.99)) for name, lr in rates.items()}

    def handle_batch(self, batch: list[torch.Tensor]) -> None:
        real, noise = batch
        fake, critic = self.model["generator"](noise), self.model["critic"]
        self.improve("critic", (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        self.improve("generator", F.softplus(-critic(fake)).mean())

    def improve(self, name: str, loss: torch.Tensor) -> None:
        self.optimizer[name].zero_grad()
        self.engine.backward(loss)  # gives the gradients of the global batch
        self.optimizer[name].step()
        self.batch_metrics[f"loss_{name}"] = loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    pt.add_arguments(parser).parse_args()
    runner = GAN()
    runner.run()
    points = runner.model["generator"](torch.randn(4096, NOISE)).detach()
    print(f"Generated points: centre {points.mean(0).numpy().round(2)}, spread {points.std(0).numpy().round(2)}")
