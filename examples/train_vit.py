"""A Vision Transformer from scratch, with mixup, label smoothing, and a warm-up before a cosine.

python examples/train_vit.py --engine=tp -o tp=2x2 --data uoft-cs/cifar10
python examples/train_vit.py --engine=amp-fsdp --data my/image/folder --image-size=224 --patch=16 --width=768
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from train_resnet import Images, open_images

import powertrain as pt


class Mixup(Dataset):
    """Blends each image with a random other one. Mixing within a batch would depend on the micro-batch size."""

    def __init__(self, images: Images, classes: int, alpha: float) -> None:
        self.images, self.classes, self.alpha = images, classes, alpha

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        ratio = torch.distributions.Beta(self.alpha, self.alpha).sample()
        (one, label), (other, second) = self.images[index], self.images[int(torch.randint(len(self), ()))]
        targets = F.one_hot(torch.tensor([second, label]), self.classes).float()
        return other.lerp(one, ratio), targets[0].lerp(targets[1], ratio)


class ViTRunner(pt.Runner):
    num_epochs = 5
    grad_clip_norm = 1.0
    valid_metric = "accuracy01"

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(hparams=vars(args))
        self.args = args

    def get_loaders(self) -> dict[str, DataLoader]:
        args = self.args
        train, valid, self.classes = open_images(args.data)
        self.size = train.size = valid.size = args.image_size or train.size
        mixed = Mixup(train, self.classes, args.mixup) if args.mixup else train
        options = {"batch_size": args.batch_size, "num_workers": args.loader_workers}
        return {"train": DataLoader(mixed, shuffle=True, **options), "valid": DataLoader(valid, **options)}

    def get_model(self) -> torch.nn.Module:
        args = self.args
        config = transformers.ViTConfig(
            image_size=self.size,
            patch_size=args.patch,
            hidden_size=args.width,
            intermediate_size=4 * args.width,
            num_hidden_layers=args.layers,
            num_attention_heads=max(2, args.width // 32),
            num_labels=self.classes,
        )
        return transformers.ViTForImageClassification(config)

    def get_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), self.args.lr, weight_decay=0.05)

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        return transformers.get_cosine_schedule_with_warmup(optimizer, self.total_steps // 10, self.total_steps)

    def get_callbacks(self) -> list[pt.Callback]:
        return [pt.AccuracyCallback(), pt.SchedulerCallback(mode="batch")]

    def handle_batch(self, batch: Any) -> torch.Tensor:
        images, targets = batch
        logits = self.model(images).logits
        self.batch = {"logits": logits, "targets": targets}
        return F.cross_entropy(logits, targets, label_smoothing=self.args.smoothing * self.is_train_loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="'digits', a folder, or a dataset's name on the hub")
    parser.add_argument("--batch-size", type=int, default=64, help="the global batch size")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--image-size", type=int, help="default: 32, or 16 for the digits")
    parser.add_argument("--patch", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--mixup", type=float, default=0.2, help="its alpha; 0 turns it off")
    parser.add_argument("--smoothing", type=float, default=0.1)
    parser.add_argument("--loader-workers", type=int, default=0, help="on each rank")
    ViTRunner(pt.add_arguments(parser).parse_args()).run()
