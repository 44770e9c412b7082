"""Fine-tunes BERT on a task of GLUE, with that task's metrics. The defaults are ColossalAI's published recipe.

python examples/train_glue.py --engine=colossal-zero2 --task=mrpc
python examples/train_glue.py --engine=ddp --task=cola --data glue_data/CoLA
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers
from glue import TASKS, load_task
from torch.utils.data import DataLoader

import powertrain as pt


class GlueRunner(pt.Runner):
    num_epochs = 3
    minimize_valid_metric = False

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.task = args, TASKS[args.task]
        super().__init__(hparams=vars(args), valid_metric=next(iter(self.task.metrics)))

    def get_loaders(self) -> dict[str, DataLoader]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.args.model)

        def collate(rows: list[tuple[tuple[str, ...], float]]) -> Any:
            texts = map(list, zip(*(texts for texts, _ in rows)))
            batch = tokenizer(*texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
            batch["labels"] = torch.tensor([label for _, label in rows])
            return batch

        return {
            key: DataLoader(rows, self.args.batch_size, shuffle=key == "train", collate_fn=collate)
            for key, rows in load_task(self.args.task, self.args.data).items()
        }

    def get_model(self) -> torch.nn.Module:
        transformers.logging.disable_progress_bar()
        outputs = len(self.task.classes) or 1
        return transformers.AutoModelForSequenceClassification.from_pretrained(self.args.model, num_labels=outputs)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
        groups = [{"params": matrices, "weight_decay": self.args.decay}, {"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.args.lr)

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        warm_up = int(self.args.warm_up * self.total_steps)
        return transformers.get_linear_schedule_with_warmup(optimizer, warm_up, self.total_steps)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.SchedulerCallback(mode="batch")]

    def on_loader_start(self, runner: pt.Runner) -> None:
        self.pairs: list[tuple[float, float]] = []

    def handle_batch(self, batch: Any) -> torch.Tensor:
        output = self.model(**batch)
        if not self.is_train_loader:
            predicted = output.logits.argmax(-1) if self.task.classes else output.logits[:, 0]
            self.pairs += zip(batch["labels"].tolist(), predicted.tolist())
        return output.loss

    def on_loader_end(self, runner: pt.Runner) -> None:
        if not self.is_train_loader:
            labels, predicted = zip(*(pair for pairs in self.engine.gather_objects(self.pairs) for pair in pairs))
            self.loader_metrics.update({name: score(labels, predicted) for name, score in self.task.metrics.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, default="mrpc")
    parser.add_argument("--data", default="nyu-mll/glue", help="the task's folder, or GLUE's name on the hub")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a folder, or a name on the hub")
    parser.add_argument("--batch-size", type=int, default=32, help="the global batch size")
    parser.add_argument("--lr", type=float, default=2.4e-5)
    parser.add_argument("--decay", type=float, default=0.01)
    parser.add_argument("--warm-up", type=float, default=0.1, help="as a fraction of the steps")
    GlueRunner(pt.add_arguments(parser).parse_args()).run()
