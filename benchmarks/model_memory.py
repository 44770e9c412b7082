"""The memory of GPT-2 (124M) with AdamW on four processes, against `ddp` and against `powertrain estimate`.

python benchmarks/model_memory.py
python benchmarks/model_memory.py --estimates
"""

from __future__ import annotations

import argparse
import gc
import os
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
from powertrain.runners.trials.job_summary import SummaryTrial
from powertrain.sharding.shape_only_init import shape_only_init

ENGINES = "ddp,fsdp,fsdp:lazy_init=true,ds-zero2,ds-zero3:lazy_init=true"


class Measured(pt.Runner):
    # A copy for a background save would count against ddp alone.
    verbose, background_save, micro_batch_size = False, False, 1

    def get_loaders(self) -> dict[str, DataLoader]:
        tokens = torch.randint(50257, (12, 8))
        return {"train": DataLoader(StackDataset(input_ids=tokens, labels=tokens), 4)}

    def get_model(self) -> torch.nn.Module:
        kind = transformers.GPT2LMHeadModel  # imported before the idle size is read, as is the backend
        torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
        if self.engine.name.startswith("ds-"):
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
            import deepspeed  # noqa: F401
        gc.collect()
        self.idle, self.state = psutil.Process().memory_info().rss, 0
        return kind(transformers.GPT2Config(use_cache=False))

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def handle_batch(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def on_step_end(self, runner: pt.Runner) -> None:
        if self.step == 1:  # from now on, read what is resident as an update begins: weights, gradients and state
            for optimizer in self.engine.stepped_optimizers():
                optimizer.register_step_pre_hook(lambda *_: self.read_state())

    def read_state(self) -> None:
        self.state = max(self.state, psutil.Process().memory_info().rss - self.idle)

    def on_experiment_end(self, runner: pt.Runner) -> None:
        of_ranks = self.engine.gather_from_all((peak_memory(torch.device("cpu")) - self.idle, self.state))
        self.peak, self.state = map(max, zip(*of_ranks))


def measure(variant: Variant, nproc: int, logdir: str, steps: int) -> tuple[int, int]:
    """The peak and the state of the largest rank, in bytes. It resumes if ``logdir`` has a run."""
    gc.collect()  # the runner before, with the files of its weights
    engine = pt.get_engine(variant.name, nproc=nproc, device="cpu", **variant.options)
    runner = Measured(engine=engine, logdir=logdir, resume="auto", max_steps=steps)
    runner.run()
    return runner.peak, runner.state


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
    parser.add_argument("--engines", default=ENGINES)
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--estimates", action="store_true", help="only those of large models, in GB a GPU")
    args = parser.parse_args()
    if args.estimates:
        print_estimates()
        return
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # else glibc keeps what sharding frees
    needs = {need.name: need.total for need in estimate_for(SummaryTrial().build_here(Measured()), args.nproc).needs}
    print(f"{'MB above an idle process':<28}{'peak':>6}{'of first':>10}{'resumed':>9}{'state':>7}{'estimate':>10}")
    first = None
    for variant in map(Variant.parse, args.engines.split(",")):
        with tempfile.TemporaryDirectory() as logdir:
            peak, state = measure(variant, args.nproc, logdir, steps=2)
            resumed = ""
            if variant.options.get("lazy_init"):
                resumed = f"{measure(variant, args.nproc, logdir, steps=3)[0] / 1e6:.0f}"
        need = needs[variant.name]
        first = first or peak
        print(
            f"{variant!s:<28}{peak / 1e6:6.0f}{peak / first:10.2f}{resumed:>9}{state / 1e6:7.0f}"
            f"{need / 1e6:10.0f} ({need / state - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
