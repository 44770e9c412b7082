"""STAND-INS for what needs CUDA, so that our own side of Gemini can be tested on a CPU.

A test that passes with these says nothing about the real kernels or a real GPU.
"""

import dataclasses
import types
from unittest import mock

import torch

import powertrain as pt
from powertrain.backends.colossalai.gemini import Gemini
from powertrain.backends.colossalai.startup import start_colossalai


class StandInCPUAdamKernel:
    """As ColossalAI's, which needs the CUDA toolkit to build, it takes the count of steps as a number."""

    def __init__(self, *settings):
        self.is_decoupled = settings[-1]

    def step(self, step, lr, beta1, beta2, eps, decay, corrects, weight, gradient, mean, square, scale):
        assert (type(step), corrects, scale, self.is_decoupled) == (int, True, -1, True)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient**2, 1 - beta2)
        weight -= lr * (mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + decay * weight)


class GeminiOnStandInCUDA(Gemini):
    """The real Gemini, with the CPU standing in for the GPU: so its chunks have nowhere to move."""

    capabilities = dataclasses.replace(Gemini.capabilities, device_types=("cpu",), instead_of_cuda="")

    def start_library(self, groups, blocks, cleanup):
        chunks = start_colossalai(self.context.device).zero.gemini.chunk
        stays = property(lambda chunk: torch.device("cuda"), lambda chunk, device: None)
        cleanup.enter_context(mock.patch.object(chunks.Chunk, "shard_device", stays, create=True))
        cleanup.enter_context(mock.patch.object(chunks.ChunkManager, "move_chunk"))
        kernels = types.SimpleNamespace(CPUAdamOptimizer=StandInCPUAdamKernel)
        with mock.patch("colossalai.kernel.kernel_loader.CPUAdamLoader.load", return_value=kernels):
            return super().start_library(groups, blocks, cleanup)


def gemini_on_stand_in(**options):
    return pt.Engine(strategy=GeminiOnStandInCUDA, **options)
