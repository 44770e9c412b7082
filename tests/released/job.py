"""The jobs that wrote the run folders beside this. They are never written again, and every later version resumes them.

For a new format, `python job.py format-N` in this folder adds one. Its runs are stopped within an epoch,
beside the weights and metrics that an unbroken run ends with. Format 1 has only `run`, from one device.
"""

import json
import sys
from pathlib import Path

import fsspec
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import powertrain as pt

X = torch.arange(29 * 4.0).square().sin().view(29, 4)
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0).long()


class Counter(pt.Callback):
    """State of the kinds that JSON lacks."""

    def __init__(self):
        self.state = {"steps": (), "by_epoch": {}, "least": float("inf"), "sum": torch.zeros(1)}

    def on_step_end(self, runner):
        self.state["steps"] += (runner.step,)
        self.state["by_epoch"][runner.epoch_step] = {runner.step}
        self.state["sum"] = self.state["sum"] + runner.step

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Job(pt.Runner):
    num_epochs, micro_batch_size, valid_metric, verbose = 3, 4, "loss", False

    def get_loaders(self):
        train, valid = TensorDataset(X[:24], Y[:24]), TensorDataset(X[24:], Y[24:])
        return {"train": DataLoader(train, 8, shuffle=True), "valid": DataLoader(valid, 4)}

    def get_model(self):
        first, tied = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        tied.weight = first.weight
        return nn.Sequential(first, nn.BatchNorm1d(4, eps=1e-3), nn.Tanh(), nn.Dropout(0.2), tied, nn.Linear(4, 3))

    def get_optimizer(self, model):
        groups = [{"params": model[:5].parameters()}, {"params": model[5].parameters(), "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, 0.05, eps=1e-3)

    def get_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def get_callbacks(self):
        return {
            "accuracy": pt.AccuracyCallback(),
            "auc": pt.AUCCallback(),
            "f1": pt.PrecisionRecallF1Callback(),
            "average": pt.EMACallback(decay=0.5),
            "patience": pt.EarlyStoppingCallback(patience=5),
            "counter": Counter(),
        }

    def handle_batch(self, batch):
        self.batch = {"logits": self.model(batch[0]), "targets": batch[1]}
        return F.cross_entropy(self.batch["logits"], batch[1])


class StreamJob(Job):
    """Its checkpoints hold each shard's position and shuffle buffer, the record of exact mode, and files of history."""

    exact, keep_last = True, 1

    def get_loaders(self):
        def open_shard(index, num_shards):
            samples = pt.FileStream(range(index, 4, num_shards), lambda part: zip(X[part::4], Y[part::4]))
            return DataLoader(pt.ShuffleBuffer(samples, 5), 4, drop_last=True)

        return {**super().get_loaders(), "train": pt.ShardedStream(open_shard, 2)}

    def on_loader_end(self, runner):
        if self.epoch_step == 1 and self.is_train_loader:  # more than a manifest holds
            self.loader_metrics.update({f"n{number}": number for number in range(500)})


def write_end(kind, folder):
    whole = kind(engine="cpu")
    whole.run()
    save_file({name: value.clone() for name, value in whole.model.state_dict().items()}, folder / "end.safetensors")
    (folder / "end.json").write_text(json.dumps(whole.experiment_metrics, indent=1) + "\n")
    return whole


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    Job(engine="fsdp", logdir=folder / "run", max_steps=4).run()
    Job(engine="ds-zero2", logdir=folder / "flat-shards", max_steps=4).run()
    Job(engine="cpu", logdir="memory://bucket", max_steps=4).run()
    fsspec.filesystem("memory").get("/bucket", str(folder / "bucket"), recursive=True)
    write_end(Job, folder).predict_loader(DataLoader(X, 8), output=folder / "predictions", engine="ddp")
    StreamJob(engine="ddp", logdir=folder / "stream/run", max_steps=7).run()
    write_end(StreamJob, folder / "stream")
