"""Averages gradients over the mesh's data axis, bucket by bucket while the last backward is still running.

Torch's DDP would hold a second copy of the gradients through all micro-batches. It also refuses a gradient that one
backward adds to twice, and takes a pipeline stage's missing gradient for zeros.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from powertrain.distributed.collectives import GroupCollectives
from powertrain.distributed.collectives.buckets import into_buckets

_BUCKET_BYTES = 25 * 2**20  # as DDP's


class BucketReducer:
    """The result is that of ``average_gradients``, whichever gradients each rank has.

    The buckets hold the parameters that had dense gradients in the previous step, and are launched in one order on all
    ranks. Whatever else has a gradient after backward is averaged then.
    """

    def __init__(self, group: GroupCollectives) -> None:
        self._group = group
        self._expected: list[nn.Parameter] = []  # in the order in which backward should reach them
        self.start_step()

    def start_step(self) -> None:
        self._buckets = into_buckets(self._expected, _BUCKET_BYTES)
        self._requests: list[Any] = []  # of the buckets that have been launched
        self._means: dict[nn.Parameter, torch.Tensor] = {}  # views of those
        self._taken: set[nn.Parameter] = set()  # whose gradients on this rank have gone into them

    @contextlib.contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around the step's last backward."""
        waiting = [set(bucket) for bucket in self._buckets]

        def on_gradient(parameter: Any) -> None:
            waiting[bucket_of[parameter]].discard(parameter)
            while len(self._requests) < len(waiting) and not waiting[len(self._requests)]:
                self._launch_next()

        bucket_of = {parameter: number for number, bucket in enumerate(self._buckets) for parameter in bucket}
        with contextlib.ExitStack() as undo:
            for parameter in bucket_of:
                if parameter.requires_grad:
                    undo.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
            yield

    @torch.no_grad()
    def _launch_next(self) -> None:
        """The bucket takes the gradients' place, so a later addition to one of them starts a new gradient."""
        bucket, parts = self._buckets[len(self._requests)], []
        for parameter in bucket:
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or gradient.dtype != parameter.dtype:
                gradient = torch.zeros_like(parameter)
            else:
                parameter.grad = None
                self._taken.add(parameter)
            parts.append(gradient.reshape(-1))
        flat = torch.cat(parts).div_(self._group.size)
        self._requests.append(dist.all_reduce(flat, group=self._group.group_for(flat), async_op=True))
        self._means.update(zip(bucket, flat.split([parameter.numel() for parameter in bucket])))

    @torch.no_grad()
    def finish(self, parameters: Sequence[nn.Parameter]) -> None:
        """After the last backward. Every rank calls this."""
        while len(self._requests) < len(self._buckets):
            self._launch_next()
        flags = self._group.any_of([flag for p in parameters for flag in (p in self._taken, p.grad is not None)])
        self._group.average_gradients([parameter for parameter, is_left in zip(parameters, flags[1::2]) if is_left])
        for request in self._requests:
            request.wait()
        for parameter, is_taken in zip(parameters, flags[::2]):
            if is_taken:
                mean = self._means[parameter].view(parameter.shape)
                mean = mean if parameter.is_contiguous() else torch.empty_like(parameter).copy_(mean)
                parameter.grad = mean if parameter.grad is None else mean.add_(parameter.grad)
        self._expected = [p for p in reversed(parameters) if p.grad is not None and not p.grad.is_sparse]
        self._means = {}
