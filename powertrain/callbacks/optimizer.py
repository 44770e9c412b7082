from __future__ import annotations

from powertrain.callbacks.base import Callback


class OptimizerCallback(Callback):
    """Has the optimizer ``optimizer_key`` (all of them, if None) minimise ``batch_metrics[metric_key]``.

    Each optimizer gets the gradient of its own loss alone. One without such a callback minimises ``loss``.
    """

    def __init__(self, metric_key: str = "loss", optimizer_key: str | None = None) -> None:
        self.metric_key, self.optimizer_key = metric_key, optimizer_key
