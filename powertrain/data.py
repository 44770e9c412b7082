"""Only says what to use for Catalyst's ``data``."""

raise ImportError("powertrain has no data. Take samplers from torch.utils.data or pytorch-metric-learning.")
