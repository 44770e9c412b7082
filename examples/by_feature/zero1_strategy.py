"""ZeRO stage 1 as a strategy: each parameter's optimizer state lives on one rank, which updates it for all.

python examples/by_feature/zero1_strategy.py   # checks it against a plain loop, on two processes
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

import powertrain as pt
from powertrain.conformance import check_engine
from powertrain.strategy import (
    ActiveStep,
    Capabilities,
    DistributedOptions,
    MultiProcessRuntime,
    Shard,
    ShardedValue,
    Strategy,
)


class ZeRO1(Strategy):
    Options = DistributedOptions
    Runtime = MultiProcessRuntime
    capabilities = Capabilities(
        sharded=True,
        refusals={
            "manual steps": "your own optimizer.step() would update every parameter on every rank. Use --engine=ddp.",
            "LBFGS": "it needs the state of all weights at once. Use --engine=ddp.",
        },
    )

    def setup(self) -> None:
        context = self.context
        # The largest parameters first, each to the rank that has the fewest elements so far.
        self.owner, loads = {}, [0] * context.world_size
        for parameter in sorted(context.parameters, key=torch.numel, reverse=True):
            self.owner[parameter] = loads.index(min(loads))
            loads[self.owner[parameter]] += parameter.numel()
        # After a resume the optimizers hold the full state. Only this rank's part goes to the device.
        for optimizer in context.workload.optimizers.values():
            for parameter in list(optimizer.state):
                if self.owner[parameter] != context.rank:
                    del optimizer.state[parameter]
        super().setup()
        context.cleanup.callback(self.gather_optimizer_state)

    def reduce_gradients(self, step: ActiveStep) -> None:
        self.context.collectives.average_gradients(self.context.parameters)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
        context = self.context
        gradients = {p: p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        for parameter in gradients:  # an optimizer skips a parameter that has no gradient
            if self.owner[parameter] != context.rank:
                parameter.grad = None
        optimizer.step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for rank in range(context.world_size):
            context.collectives.broadcast_tensors([p for p in gradients if self.owner[p] == rank], source=rank)

    def sharded_state_dict(self) -> dict[str, Any]:
        state = self.context.state_dict()
        for saved in state["optimizers"].values():
            saved["state"] = self.with_other_ranks(saved["state"])
        return state

    def with_other_ranks(self, own: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The state of all parameters, by name. Only shapes and types are sent, as meta tensors."""
        world = self.context.world
        outline = {
            name: {key: value.to("meta") if torch.is_tensor(value) else value for key, value in entries.items()}
            for name, entries in own.items()
        }
        merged = {}
        for of_rank in world.all_gather_object(outline).values():
            merged.update(of_rank)
        for name, entries in merged.items():
            for key, value in entries.items():
                if torch.is_tensor(value):
                    shards = [Shard.of_all(own[name][key])] if name in own else []
                    entries[key] = ShardedValue.from_shards(shards, value.shape, value.dtype, world)
        return merged

    def gather_optimizer_state(self) -> None:
        """The user gets their optimizers back with the full state."""
        if not self.context.keep_state:
            return
        workload = self.context.workload
        parameters = workload.named_parameters()
        for optimizer_key, saved in self.sharded_state_dict()["optimizers"].items():
            for name, entries in saved["state"].items():
                workload.optimizers[optimizer_key].state[parameters[name]] = {
                    key: value.fetch() if isinstance(value, ShardedValue) else value for key, value in entries.items()
                }
        workload.move_optimizer_state()


if __name__ == "__main__":
    report = check_engine(pt.Engine("zero1", strategy=ZeRO1), nproc=2)
    print(report)
    raise SystemExit(not report.passed)
