"""The dataset and the LeNet that the configs in this folder use."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


def dataset(train: bool, size: int = 32) -> TensorDataset:
    """Scikit-learn's 1,797 digits, scaled up from 8 x 8. Every fifth is held out."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    is_chosen = (torch.arange(len(images)) % 5 > 0) == train
    return TensorDataset(
        F.interpolate(images[is_chosen], size, mode="bilinear"), torch.tensor(digits.target)[is_chosen]
    )


class LeNet(nn.Module):
    """LeNet-5, for grey images of 32 x 32."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(
            nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, num_classes)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).flatten(1))
