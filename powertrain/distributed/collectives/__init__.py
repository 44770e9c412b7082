"""The collectives of a process group: on objects, on tensors with gradients, and on a step's numbers."""

from powertrain.distributed.collectives.base import Collectives
from powertrain.distributed.collectives.group import GroupCollectives

__all__ = ["Collectives", "GroupCollectives"]
