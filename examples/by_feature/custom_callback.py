"""A callback that stops the run once the smoothed loss is low enough.

Its state is in the checkpoint, so a resumed run stops at the same step as an uninterrupted one.

python examples/by_feature/custom_callback.py --logdir=logs/smooth --max-steps=20
python examples/by_feature/custom_callback.py --logdir=logs/smooth --resume=auto --engine=ddp
"""

import argparse
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt


class StopAtLoss(pt.Callback):
    def __init__(self, goal: float, decay: float = 0.9) -> None:
        self.goal, self.decay = goal, decay
        self.smoothed: float | None = None

    def on_step_end(self, runner: pt.Runner) -> None:
        loss = float(runner.batch_metrics["loss"])  # of the global batch, so it is the same on all ranks
        self.smoothed = loss if self.smoothed is None else self.decay * self.smoothed + (1 - self.decay) * loss
        if self.smoothed < self.goal:
            runner.stop(final=True)

    def on_loader_end(self, runner: pt.Runner) -> None:
        if runner.is_train_loader and self.smoothed is not None:
            runner.loader_metrics["smoothed_loss"] = self.smoothed

    def state_dict(self) -> dict[str, Any]:
        return {"smoothed": self.smoothed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.smoothed = state["smoothed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    pt.add_arguments(parser).parse_args()
    torch.manual_seed(0)
    features, model = torch.randn(512, 8), nn.Linear(8, 1)
    stopper, runner = StopAtLoss(goal=0.05), pt.SupervisedRunner()
    runner.train(
        model=model,
        criterion=nn.MSELoss(),
        optimizer=torch.optim.SGD(model.parameters(), 0.05),
        loaders={"train": DataLoader(TensorDataset(features, features @ torch.randn(8, 1)), 32, shuffle=True)},
        callbacks=[stopper],
        num_epochs=20,
    )
    print(f"The smoothed loss is {stopper.smoothed:.4f} after {runner.step} steps.")
