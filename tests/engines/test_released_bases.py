"""Engines that are written to version 0.1's ``PartitionedEngine`` and ``GatheringEngine`` still conform."""

import pytest
import torch
import torch.distributed as dist
from callback_jobs import BOTH, LOADER, resumed, valid_loss
from jobs import assert_same, classify, mlp, plain_loop, train
from torch import nn

import powertrain as pt
from powertrain.conformance import check_engine
from powertrain.engines.gathering import GatheringEngine
from powertrain.engines.partitioned import PartitionedEngine
from powertrain.engines.shares import Share

CASES = ["AdamW, two groups, clipping", "frozen, unused and thawed parameters", "resume from one device"]


class ToyLibrary:
    """Each rank has masters for a run of each flat tensor in ``flat_of``, and steps those."""

    def _start_library(self, groups):
        self.flat_of, self.shares = self.flat_tensors(groups), {}
        for parameter, flat in self.flat_of.items():
            start, stop = (flat.numel() * rank // self.world_size for rank in (self.rank, self.rank + 1))
            self.shares[parameter] = Share(flat.detach().view(-1)[start:stop].clone(), 0, start, stop - start)
        for group in groups:
            group["params"] = [self.shares[parameter].master for parameter in group["params"]]
        return self._inner_for(groups) if groups else None

    def _share_of(self, parameter):
        return self.shares[parameter]

    def _finish_reduction(self):
        self.collectives.average_gradients(list(self.flat_of.values()))
        for parameter, flat in self.flat_of.items():
            share = self.shares[parameter]
            share.master.grad = None if flat.grad is None else share.of_whole(flat.grad)

    def _local_gradients(self, parameters):
        own = [share.master.grad for share in self.shares.values() if share.master.grad is not None]
        return own, sum(gradient.square().sum() for gradient in own)

    def _step_library(self):
        self._inner.step()
        self._refresh_library()

    def _refresh_library(self):
        for parameter, flat in self.flat_of.items():
            self.shares[parameter].of_whole(flat.data.zero_()).copy_(self.shares[parameter].master)
            dist.all_reduce(flat.data)


class ToyPartitioned(ToyLibrary, PartitionedEngine):
    def flat_tensors(self, groups):
        return {parameter: parameter for group in groups for parameter in group["params"]}


class ToyGathering(ToyLibrary, GatheringEngine):
    zeroes_unused = True

    def flat_tensors(self, groups):
        return {parameter: stand_in for unit in self._units for stand_in, (parameter,) in unit.bundles.items()}

    def _stand_ins(self, parameters, trained):
        return {nn.Parameter(p.data.flatten().to(self.device, copy=True), p in trained): [p] for p in parameters}

    def _backward_library(self, loss):
        torch.autograd.backward(loss)

    def zero_grad(self):
        super().zero_grad()
        for unit in self._units:
            unit.store.zero_grad()


@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize("kind", [ToyPartitioned, ToyGathering])
def test_a_subclass_with_the_released_hooks_conforms(engine, kind):
    report = check_engine(kind(device=engine.device.type), 2, CASES)
    assert [result.status for result in report.results] == ["passed"] * len(CASES), str(report)


@pytest.mark.portable
@pytest.mark.engines("ddp:2")
@pytest.mark.parametrize("kind", [ToyPartitioned, ToyGathering])
def test_an_average_works_without_load_shards(engine, kind, folder):
    def run(**settings):
        toy = kind(device=engine.device.type, **kind.conformance_options)
        return train(toy, classify, mlp(), BOTH, callbacks=[pt.SWACallback(every_steps=1)], num_epochs=2, **settings)

    model, average = mlp(), torch.optim.swa_utils.AveragedModel(mlp())
    for batch in [*LOADER] * 2:
        average.update_parameters(plain_loop(model, [batch]))
    runner = resumed(run, folder, 4)
    assert_same(runner.model, average.module)
    assert runner.epoch_metrics["valid"]["loss"] == pytest.approx(valid_loss(average), abs=1e-5)
    assert_same(pt.load_weights(folder / "checkpoints/last"), model)
