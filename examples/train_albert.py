"""Fine-tunes a pretrained ALBERT on SST-2.

python examples/train_albert.py --engine=ddp --data stanfordnlp/sst2 --batch-size=16 --max-steps=150
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers
from splits import load_splits
from torch.utils.data import DataLoader

import powertrain as pt


class AlbertRunner(pt.Runner):
    grad_clip_norm = 1.0
    valid_metric = "accuracy01"

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(hparams=vars(args))
        self.args = args

    def get_loaders(self) -> dict[str, DataLoader]:
        splits = load_splits(self.args.data, ("sentence", "text"))
        self.classes = max(2, max(splits["train"].unique("label")) + 1)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.args.model)

        def collate(rows: list[dict[str, Any]]) -> Any:
            texts = [str(row["input"]) for row in rows]
            batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
            batch["labels"] = torch.tensor([row["label"] for row in rows])
            return batch

        return {
            key: DataLoader(split, self.args.batch_size, shuffle=key == "train", collate_fn=collate)
            for key, split in splits.items()
        }

    def get_model(self) -> torch.nn.Module:
        transformers.logging.disable_progress_bar()
        return transformers.AutoModelForSequenceClassification.from_pretrained(self.args.model, num_labels=self.classes)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), self.args.lr)

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return transformers.get_linear_schedule_with_warmup(optimizer, self.total_steps // 10, self.total_steps)

    def get_callbacks(self) -> list[pt.Callback]:
        return [
            pt.AccuracyCallback(input_key="logits", target_key="targets"),
            pt.SchedulerCallback(mode="batch"),
        ]

    def handle_batch(self, batch: Any) -> torch.Tensor:
        output = self.model(**batch)
        self.batch = {"logits": output.logits, "targets": batch["labels"]}
        return output.loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="stanfordnlp/sst2", help="a folder, or a dataset's name on the hub")
    parser.add_argument("--model", default="albert/albert-base-v2", help="a folder, or a model's name on the hub")
    parser.add_argument("--batch-size", type=int, default=32, help="the global batch size")
    parser.add_argument("--lr", type=float, default=2e-5)
    AlbertRunner(pt.add_arguments(parser).parse_args()).run()
