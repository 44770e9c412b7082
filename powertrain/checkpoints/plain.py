"""Moves state between plain models and optimizers and a checkpoint's sections, by parameter name."""

from powertrain.checkpoints.modules import load_module, module_state, plain_name
from powertrain.checkpoints.optimizers import group_settings, load_optimizer, optimizer_state

__all__ = ["group_settings", "load_module", "load_optimizer", "module_state", "optimizer_state", "plain_name"]
