"""STAND-INS for APEX, which needs CUDA, so that our own side of its engines can be tested on a CPU.

Nothing here is APEX, and a test that passes with these says nothing about the real kernels or a real GPU.
"""

import dataclasses
import sys
import types
from unittest import mock

import torch
from torch.nn import functional as F

import powertrain as pt
from powertrain.backends.apex.strategy import Apex, ApexDataParallel, ApexDDP


def reached_by_kernel(weights):
    """As APEX's launcher, it refuses weights that are not flat, and launches nothing if the last one is empty."""
    if not all(weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
        raise RuntimeError("A tensor was not contiguous.")
    return weights if weights[-1].numel() else []


class StandInFusedAdam(torch.optim.Optimizer):
    """It behaves as APEX's does: one count of steps and one list of masters a group, and decoupled decay."""

    calls = 0

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.adam_w_mode = 1
        self.param_groups_master = [{"params": [None] * len(group["params"])} for group in self.param_groups]

    @torch.no_grad()
    def step(self):
        StandInFusedAdam.calls += 1
        for group, masters in zip(self.param_groups, self.param_groups_master):
            step = group["step"] = group.get("step", 0) + 1
            (beta1, beta2), decay = group["betas"], group["weight_decay"]
            assert group["bias_correction"]
            for weight, _ in zip(reached_by_kernel(group["params"]), masters["params"]):
                mean, square = self.state[weight]["exp_avg"], self.state[weight]["exp_avg_sq"]
                gradient = weight.grad if self.adam_w_mode else weight.grad + decay * weight
                mean.lerp_(gradient, 1 - beta1)
                square.lerp_(gradient**2, 1 - beta2)
                change = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
                weight -= group["lr"] * (change + decay * weight * self.adam_w_mode)


class StandInFusedSGD(torch.optim.Optimizer):
    """It behaves as APEX's does: a buffer for every weight, and a group's last one says if this step is the first."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            is_first = "momentum_buffer" not in self.state[group["params"][-1]]
            for weight in reached_by_kernel(group["params"]):
                buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                change = weight.grad + group["weight_decay"] * weight
                if momentum := group["momentum"]:
                    buffer.copy_(change if is_first else buffer * momentum + (1 - group["dampening"]) * change)
                    change = change + momentum * buffer if group["nesterov"] else buffer
                weight -= group["lr"] * change


def stand_in_apex():
    optimizers = types.SimpleNamespace(FusedAdam=StandInFusedAdam, FusedSGD=StandInFusedSGD)
    norms = mock.Mock(
        spec=["fused_layer_norm", "fused_layer_norm_affine", "fused_rms_norm", "fused_rms_norm_affine"],
        **{
            "fused_layer_norm.side_effect": lambda x, shape, eps: F.layer_norm(x, shape, eps=eps),
            "fused_layer_norm_affine.side_effect": lambda x, w, b, shape, eps: F.layer_norm(x, shape, w, b + 0, eps),
            "fused_rms_norm.side_effect": lambda x, shape, eps: F.rms_norm(x, shape, eps=eps),
            "fused_rms_norm_affine.side_effect": lambda x, w, shape, eps: F.rms_norm(x, shape, w + 0, eps),
        },
    )
    return {"apex.optimizers": optimizers, "apex.normalization.fused_layer_norm": norms}


def on_the_cpu(strategy):
    return dataclasses.replace(strategy.capabilities, instead_of_cuda="", device_types=("cpu",))


class _WithStandIns:
    def setup(self):
        self.modules = stand_in_apex()
        sys.modules.update(self.modules)
        self.context.cleanup.callback(lambda: [sys.modules.pop(name) for name in self.modules])
        super().setup()


class StandInApex(_WithStandIns, Apex):
    capabilities = on_the_cpu(Apex)


class StandInApexDP(_WithStandIns, ApexDataParallel):
    capabilities = on_the_cpu(ApexDataParallel)


class StandInApexDDP(_WithStandIns, ApexDDP):
    capabilities = on_the_cpu(ApexDDP)


def apex_engine(strategy=StandInApex, **options):
    return pt.Engine(strategy=strategy, **options)
