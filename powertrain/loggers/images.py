"""Converts the images that users log (tensors, arrays, PIL images, figures) to RGB bytes."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from powertrain.errors import ConfigError

# A decoder or a resampling filter overshoots a little, or in a few pixels.
_OVERSHOOT = 0.1
_CLIPPED_FRACTION = 0.01


def as_pixels(image: Any, on_clipping: Callable[[str], None] = lambda message: None) -> np.ndarray:
    """Bytes of the shape (height, width, 3). A tensor has its channels first if it can, and an array last.

    ``on_clipping`` is told of the values' range if so much lies outside of it that the picture suffers.
    """
    from PIL import Image

    if hasattr(image, "savefig"):
        image.savefig(buffer := io.BytesIO(), format="png")
        image = Image.open(buffer)
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB"))
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = (image.detach().float() if image.is_floating_point() else image).cpu()
    pixels = np.asarray(image)
    axes = [axis for axis in ((0, 2) if is_tensor else (2, 0)) if pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4)]
    if (pixels.ndim != 2 and not axes) or pixels.dtype.kind not in "biuf":
        raise ConfigError(
            f"log_image takes one picture of 1, 3 or 4 channels, not a {type(image).__name__} of the shape "
            f"{pixels.shape}. Make a grid of several."
        )
    pixels = np.moveaxis(pixels, axes[0], 2) if axes else pixels[..., None]
    white = 1 if pixels.dtype.kind in "bf" else 255
    if pixels.size and np.mean(~(np.abs(pixels / white - 0.5) <= 0.5 + _OVERSHOOT)) > _CLIPPED_FRACTION:
        on_clipping(f"values from {pixels.min():.3g} to {pixels.max():.3g}, which are clipped to 0 to {white}")
    if pixels.dtype.kind in "bf":
        pixels = np.nan_to_num(pixels * 255.0).round()
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3])
