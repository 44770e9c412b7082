"""Simulated CUDA on torch's CPU build; see README.md. Importing this package does not import torch."""

from simulated_cuda.compiler import why_unavailable
from simulated_cuda.startup import environment

__all__ = ["environment", "host_waits", "is_active", "why_unavailable"]


def is_active() -> bool:
    """Whether this process has simulated devices, of either kind."""
    import torch

    return hasattr(torch.ops.simulated, "host_waits")


def host_waits() -> int:
    """How often this process has waited for a simulated device so far."""
    import torch

    return torch.ops.simulated.host_waits()
