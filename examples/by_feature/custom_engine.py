"""A strategy that packs what autograd saves for backward into bf16, while all the arithmetic stays fp32.

python examples/by_feature/custom_engine.py
python examples/by_feature/custom_engine.py -o min_elements=100000   # packs nothing, so it equals --engine=de
"""

import argparse
import dataclasses

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt
from powertrain.strategy import ActiveStep, EngineOptions, Strategy


@dataclasses.dataclass(frozen=True)
class PackingOptions(EngineOptions):
    min_elements: int = 1024  # checked by its type, and set by `-o min_elements=N`


class Packing(Strategy):
    """The defaults of Strategy are a plain loop on one device, so this overrides only what differs."""

    Options = PackingOptions

    def setup(self) -> None:
        super().setup()
        self.context.placement.differences.append(
            "Backward reads tensors that were rounded to bf16. Raise min_elements to round fewer."
        )

    def forward_backward(self, step: ActiveStep) -> None:
        for micro_batch in step:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                losses = step.forward(micro_batch)
            step.backward(losses)

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        is_worth_it = tensor.dtype == torch.float32 and tensor.numel() >= self.context.options.min_elements
        return tensor.detach().bfloat16() if is_worth_it else tensor.detach(), tensor.dtype

    def _unpack(self, packed: tuple[torch.Tensor, torch.dtype]) -> torch.Tensor:
        return packed[0].to(packed[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    pt.add_arguments(parser).parse_args()
    torch.manual_seed(0)
    features, model = torch.randn(1024, 16), nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
    runner = pt.SupervisedRunner(engine=pt.Engine("packing", strategy=Packing), num_epochs=5)
    runner.train(
        model=model,
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.SGD(model.parameters(), 0.5),
        loaders={"train": DataLoader(TensorDataset(features, features[:, :4].argmax(1)), 64, shuffle=True)},
        callbacks=[pt.AccuracyCallback()],
    )
