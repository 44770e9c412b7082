"""Each rank's peak memory, from building the model to the end of the run, against `ddp` and `powertrain estimate`.

python benchmarks/model_memory.py
python benchmarks/model_memory.py --models gpt2 --engines ddp,ds-zero2,ds-zero3:lazy_init=true
python tests/simulated_cuda --gpus 4 python benchmarks/model_memory.py --device cuda
python benchmarks/model_memory.py --estimates

A run makes two steps with AdamW, validates and saves, with the default settings. It fails if `fsdp` misses a target.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib
import os
import sys
import tempfile

import psutil
import torch
import transformers
from torch.utils.data import DataLoader, StackDataset

import powertrain as pt
from powertrain.comparison.estimate import estimate_for
from powertrain.compute.devices import peak_memory
from powertrain.compute.workload import Workload
from powertrain.engines.candidates import Variant
from powertrain.engines.registry import PRESETS
from powertrain.sharding.shape_only_init import shape_only_init

MODELS = {"gpt2": {}, "deep": {"n_layer": 32, "n_embd": 512, "n_head": 8, "vocab_size": 256, "n_positions": 64}}
TARGETS = {"gpt2": 0.5, "deep": 0.33}  # the most that fsdp may need on four ranks, as a part of what ddp needs
EMA_TARGET = 1.25


def build(model: str) -> torch.nn.Module:
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **MODELS[model])
    return transformers.GPT2LMHeadModel(config)


def in_use(device: torch.device) -> int:
    """Bytes of the tensors on a GPU, or else the resident memory."""
    return psutil.Process().memory_info().rss if device.type == "cpu" else torch.cuda.memory_allocated(device)


class Measured(pt.Runner):
    verbose, model_name, has_ema, state = False, "gpt2", False, 0

    def get_loaders(self) -> dict[str, DataLoader]:
        tokens, size = torch.randint(256, (2 * self.engine.world_size, 8)), self.engine.world_size
        return {name: DataLoader(StackDataset(input_ids=tokens, labels=tokens), size) for name in ("train", "valid")}

    def get_model(self) -> torch.nn.Module:
        return build(self.model_name)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.EMACallback()] if self.has_ema else []

    def handle_batch(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def on_step_end(self, runner: pt.Runner) -> None:
        if self.step == 1:  # read what is in use as the next update begins: weights, gradients and state
            for optimizer in self.engine.stepped_optimizers():
                optimizer.register_step_pre_hook(lambda *_: setattr(self, "state", in_use(self.engine.device)))


def run_on_rank(engine: pt.Engine, model: str, has_ema: bool, logdir: str) -> list[tuple[int, int]]:
    """As under torchrun, so that the peak can be read after the run has ended."""
    # The code that a run loads counts as the idle process.
    os.environ.setdefault("DS_ACCELERATOR", engine.device.type)  # as the engine does before it imports DeepSpeed
    importlib.import_module(PRESETS[engine.name].library.module)
    importlib.import_module("transformers.models.gpt2.modeling_gpt2")
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    gc.collect()
    idle = in_use(engine.device)
    runner = Measured(engine=engine, logdir=logdir)
    runner.model_name, runner.has_ema = model, has_ema
    runner.run()
    return engine.gather_from_all((peak_memory(engine.device) - idle, runner.state - idle))


def measure(engine: pt.Engine, model: str, has_ema: bool = False) -> tuple[int, int]:
    """The peak and the model state of the largest rank, in bytes, in fresh processes."""
    with tempfile.TemporaryDirectory() as logdir:
        peaks, states = zip(*engine.launch(functools.partial(run_on_rank, engine, model, has_ema, logdir)))
    return max(peaks), max(states)


def estimates_of(model: str, nproc: int) -> dict[str, int]:
    with shape_only_init():
        module = build(model)
    workload = Workload(module, optimizers={"default": torch.optim.AdamW(module.parameters())})
    return {need.name: need.total for need in estimate_for(workload, nproc).needs}


def print_model(model: str, variants: list[Variant], nproc: int, device: str) -> list[str]:
    """Print a table, and return the targets that were missed."""
    needs, peaks = estimates_of(model, nproc), {}
    print(f"{model + ', MB above idle':<28}{'peak':>6}{'of first':>10}{'with EMA':>16}{'state':>7}{'estimate':>10}")
    for variant in variants:
        engine = pt.get_engine(variant.name, nproc=nproc, device=device, **variant.options)
        peak, state = measure(engine, model)
        peaks[str(variant)], with_ema, need = peak, "", needs[variant.name]
        if str(variant) == "fsdp":
            peaks["ema"] = measure(engine, model, has_ema=True)[0]
            with_ema = f"{peaks['ema'] / 1e6:.0f} ({peaks['ema'] / peak - 1:+.0%})"
        print(
            f"{variant!s:<28}{peak / 1e6:6.0f}{peak / peaks[str(variants[0])]:10.2f}{with_ema:>16}{state / 1e6:7.0f}"
            f"{need / 1e6:10.0f} ({need / state - 1:+.0%})",
            flush=True,
        )
    return [
        f"{model}: {name} needs {peaks[name] / peaks[base]:.3f}x the memory of {base}, and the target is {target}x."
        for name, base, target in (("fsdp", "ddp", TARGETS[model]), ("ema", "fsdp", EMA_TARGET))
        if nproc == 4 and {name, base} <= peaks.keys() and peaks[name] > target * peaks[base]
    ]


def print_estimates() -> None:
    names = ("ddp", "ds-zero2", "ds-zero3", "fsdp")
    print("parameters", "GPUs", *names, sep=" | ")
    for width, layers in ((1600, 48), (4096, 34), (8192, 30), (8192, 87)):
        with shape_only_init():
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=width, n_layer=layers, n_head=32))
        workload = Workload(model, optimizers={"default": torch.optim.AdamW(model.parameters())})
        for count in (8, 64, 512):
            found = estimate_for(workload, count, precision="bf16")
            needs = {need.name: f"{need.total / 1e9:,.1f}" for need in found.needs}
            print(f"{found.parameter_count / 1e9:.1f}B", count, *(needs[name] for name in names), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--engines", default="ddp,fsdp")
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--estimates", action="store_true", help="only those of large models, in GB a GPU")
    args = parser.parse_args()
    if args.estimates:
        print_estimates()
        return
    variants = [Variant.parse(spec) for spec in args.engines.split(",")]
    missed = [
        miss for model in args.models.split(",") for miss in print_model(model, variants, args.nproc, args.device)
    ]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
