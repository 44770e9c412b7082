"""A model of many blocks, and how much of it a rank holds under the libraries that shard weights."""

import torch
from torch import nn

from powertrain.compute.placeholders import unguarded


def deep():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 30), *(nn.Linear(30, 30) for _ in range(12)))


def elements_in(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
    return sum(tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in storages.values())


def fraction_of_weights(runner):
    """Of all that the model and the library's own parameters hold at this moment."""
    zero = runner.engine.strategy.zero
    proxies = [proxy for block in zero.weights.blocks for proxy in block.proxies]
    tensors = [*runner.model.parameters(), *proxies, *(p.ds_tensor for p in proxies if hasattr(p, "ds_tensor"))]
    if chunks := getattr(getattr(zero.library, "proxy_library", None), "chunks", None):
        tensors += [chunk.payload for chunk in chunks.get_chunks(proxies)]
    with unguarded():
        return elements_in(tensors) / sum(parameter.numel() for parameter in runner.model.parameters())
