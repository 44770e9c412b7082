"""ResNet-9 on CIFAR-10, or on scikit-learn's digits, which need no download.

python examples/train_resnet.py --engine=ddp --sync-bn
python examples/train_resnet.py --engine=amp-fsdp --data uoft-cs/cifar10 --batch-size=256 --epochs=24
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import powertrain as pt


def conv(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
    layers = [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2)) if pool else nn.Sequential(*layers)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(width, width), conv(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def resnet9(width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        conv(3, width),
        conv(width, 2 * width, pool=True),
        Residual(2 * width),
        conv(2 * width, 4 * width, pool=True),
        conv(4 * width, 8 * width, pool=True),
        Residual(8 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8 * width, classes),
    )


class Images(Dataset):
    """Rows of {"input": a picture, "label": its class}, shifted and flipped at random if asked."""

    def __init__(self, rows: Any, size: int, shift: int = 0, flip: bool = False) -> None:
        self.rows, self.size, self.shift, self.flip = rows, size, shift, flip

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.rows[index]
        pixels = np.array(row["input"].convert("RGB").resize((self.size, self.size)), np.float32)
        image = F.pad(torch.from_numpy(pixels).permute(2, 0, 1) / 64 - 2, [self.shift] * 4, mode="reflect")
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        image = image[:, top : top + self.size, left : left + self.size]
        return image.flip(2) if self.flip and torch.rand(()) < 0.5 else image, row["label"]


def open_images(data: str) -> tuple[Images, Images, int]:
    """The train and validation sets, and the number of classes."""
    if data == "digits":
        from PIL import Image
        from sklearn.datasets import load_digits

        digits = load_digits()
        pictures = (Image.fromarray((pixels * 15).astype(np.uint8)) for pixels in digits.images)
        rows = [{"input": picture, "label": int(label)} for picture, label in zip(pictures, digits.target)]
        return Images(rows[:1440], 16, shift=1), Images(rows[1440:], 16), 10
    from splits import load_splits

    train, valid = load_splits(data, ("img", "image")).values()
    return Images(train, 32, shift=4, flip=True), Images(valid, 32), max(train.unique("label")) + 1


class ResNetRunner(pt.Runner):
    num_epochs = 5
    valid_metric = "accuracy01"

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(hparams=vars(args))
        self.args = args

    def get_loaders(self) -> dict[str, DataLoader]:
        train, valid, self.classes = open_images(self.args.data)
        options = {"batch_size": self.args.batch_size, "num_workers": self.args.loader_workers}
        return {"train": DataLoader(train, shuffle=True, **options), "valid": DataLoader(valid, **options)}

    def get_model(self) -> nn.Module:
        return resnet9(self.args.width, self.classes)

    def get_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), self.args.lr, momentum=0.9, nesterov=True, weight_decay=5e-4)

    def get_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        corners = [-1, 0.2 * self.total_steps, self.total_steps]
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(np.interp(step, corners, [0, 1, 0])))

    def get_callbacks(self) -> list[pt.Callback]:
        return [
            pt.AccuracyCallback(input_key="logits", target_key="targets"),
            pt.SchedulerCallback(mode="batch"),
        ]

    def handle_batch(self, batch: Any) -> torch.Tensor:
        images, targets = batch
        logits = self.model(images)
        self.batch = {"logits": logits, "targets": targets}
        return F.cross_entropy(logits, targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="digits", help="'digits', a folder, or a dataset's name on the hub")
    parser.add_argument("--batch-size", type=int, default=64, help="the global batch size")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--width", type=int, default=32, help="channels of the first layer; ResNet-9's own is 64")
    parser.add_argument("--loader-workers", type=int, default=0, help="on each rank")
    ResNetRunner(pt.add_arguments(parser).parse_args()).run()
