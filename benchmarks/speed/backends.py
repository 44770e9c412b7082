"""The time of a step on a backend: written by hand, and through powertrain, with the same optimizer.

The two take turns step by step in the same processes: powertrain's loader runs the other's step before each batch.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from figures import spread
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from workloads import DEVICE, Job, build, loss_of, wait_for_device

import powertrain as pt

WARM_UP = 3
MICRO_BATCHES = 4  # in a pipeline's step
STYLES = {**dict.fromkeys(("q", "k", "v", "up"), "colwise"), **dict.fromkeys(("o", "down"), "rowwise")}


def _sharded_by_hand(model: torch.nn.Module, engine: pt.Engine) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    param_dtype = torch.bfloat16 if engine.precision == "bf16" else None
    options = {
        "mesh": init_device_mesh(DEVICE.type, (engine.world_size,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype),
    }
    for block in model.modules():
        if type(block).__name__ in ("TransformerEncoderLayer", "GPT2Block"):
            fully_shard(block, **options)
        elif param_dtype and isinstance(block, torch.nn.BatchNorm2d):  # its kernels want fp32 weights
            fully_shard(block, mesh=options["mesh"])
    fully_shard(model, **options)


def _deepspeed_by_hand(job: Job, engine: pt.Engine) -> Any:
    import deepspeed

    if DEVICE.type == "cpu":  # as powertrain sets it
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel("ERROR")
    config = {
        "train_batch_size": job.batch_size,
        "bf16": {"enabled": engine.precision == "bf16"},
        "zero_optimization": {"stage": 2, **({"reduce_bucket_size": 2**22} if DEVICE.type == "cpu" else {})},
        "steps_per_print": 10**9,
    }
    return deepspeed.initialize(model=job.model, optimizer=job.optimizer(fused=True), config=config)[0]


def _model_parallel_by_hand(job: Job, engine: pt.Engine) -> Iterator[None]:
    """On torch's ``parallelize_module`` or ``pipelining``. Every rank reads the whole batch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model: Any = job.model.to(engine.device)
    device, size, schedule = engine.device, engine.world_size, None
    if engine.name == "tp":
        mesh = init_device_mesh(device.type, (size,))
        for block in model[1:-1]:
            styles = {
                name: ColwiseParallel() if style == "colwise" else RowwiseParallel() for name, style in STYLES.items()
            }
            parallelize_module(block, mesh, styles)
    else:
        model = model[len(model) * engine.rank // size : len(model) * (engine.rank + 1) // size]
        schedule = Schedule1F1B(PipelineStage(model, engine.rank, size, device), MICRO_BATCHES, loss_of)
    # A fused kernel takes either DTensors or plain ones.
    groups = ([p for p in model.parameters() if isinstance(p, DTensor) == is_sharded] for is_sharded in (False, True))
    optimizer = job.optimizer([{"params": group} for group in groups if group], fused=True)
    for batch in DataLoader(job.data, job.batch_size, pin_memory=device.type == "cuda"):
        x, y = (tensor.to(device, non_blocking=True) for tensor in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=engine.precision == "bf16"):
            if schedule is None:
                loss = loss_of(model(x), y)
            else:
                schedule.step(*([x] if engine.rank == 0 else []), target=y, return_outputs=False)
        if schedule is None:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def by_hand(job: Job, engine: pt.Engine) -> Iterator[None]:
    """Yields after each step."""
    if engine.name in ("tp", "pp"):
        yield from _model_parallel_by_hand(job, engine)
        return
    model, device = job.model.to(engine.device), engine.device
    sampler = DistributedSampler(job.data, engine.world_size, engine.rank)
    loader = DataLoader(
        job.data, job.batch_size // engine.world_size, sampler=sampler, pin_memory=device.type == "cuda"
    )
    if engine.name == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif engine.name == "fsdp":
        _sharded_by_hand(model, engine)
    elif engine.name == "ds-zero2":
        model = _deepspeed_by_hand(job, engine)
    optimizer = model if engine.name == "ds-zero2" else job.optimizer(model.parameters(), fused=True)
    for x, y in loader:
        if engine.name == "ds-zero2" and engine.precision == "bf16" and x.is_floating_point():
            x = x.bfloat16()  # DeepSpeed turns autocast off
        with torch.autocast(device.type, torch.bfloat16, enabled=engine.precision == "bf16"):
            loss = loss_of(model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True))
        if engine.name == "ds-zero2":
            model.backward(loss)
        else:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


class Runner(pt.Runner):
    def get_parallel_plan(self) -> dict[str, str]:
        return {f"*.{name}": style for name, style in STYLES.items()}

    def handle_batch(self, batch: Any) -> torch.Tensor:
        return loss_of(self.model(batch[0]), batch[1])


def measure(engine: pt.Engine, name: str, steps: int) -> str:
    job, stamps = build(name, steps + WARM_UP + 1), []
    other = by_hand(build(name, steps + WARM_UP + 1), engine)

    def stamp() -> None:
        wait_for_device()
        engine.barrier()
        stamps.append(time.perf_counter())

    micro_batches, calls = MICRO_BATCHES if engine.name == "pp" else 1, itertools.count()

    def collate(samples: list[Any]) -> Any:
        if next(calls) % micro_batches == 0:
            stamp()
            next(other)
            stamp()
        return default_collate(samples)

    loader = DataLoader(job.data, job.batch_size, shuffle=True, collate_fn=collate)
    # The run's own check would collate batches of its own, and so take the other's turns.
    settings = {"micro_batch_size": job.batch_size // micro_batches, "self_check": False} if micro_batches > 1 else {}
    Runner(engine=engine, verbose=False, **settings).train(
        model=job.model, optimizer=job.optimizer(fused=True), loaders={"train": loader}
    )
    spans = [end - start for start, end in itertools.pairwise(stamps)][2 * WARM_UP :]
    hand, ours = spans[0::2], spans[1::2]
    label = f"{name}, {engine.name} x {engine.world_size}, {engine.precision}"
    return f"  {label:<32} by hand {sorted(hand)[len(hand) // 2] * 1e3:7.1f} ms, powertrain {spread(ours, hand)}"


def measure_all(engine: pt.Engine, names: list[str], steps: int) -> list[str]:
    return [measure(engine, name, steps) for name in names]


if __name__ == "__main__":
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", default=["de", "ddp", "fsdp", "ds-zero2", "tp", "pp"])
    parser.add_argument("--jobs", nargs="+", default=["ResNet", "transformer", *(["GPT-2"] if on_gpu else [])])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"] if on_gpu else ["fp32"])
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    os.environ.setdefault("DS_ACCELERATOR", DEVICE.type)
    print("A step on each backend")
    for engine_name, precision in itertools.product(args.engines, args.precisions):
        chosen = pt.get_engine(engine_name, precision=precision, prefetch=False)  # or the turns would overlap
        jobs = ["decoder"] if engine_name in ("tp", "pp") else args.jobs
        print(*chosen.launch(functools.partial(measure_all, chosen, jobs, args.steps)), sep="\n", flush=True)
