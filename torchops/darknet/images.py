"""Fits images to a network's input, as Darknet does when it is built without OpenCV."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchops.darknet.build import Shape

_BACKGROUND = 0.5


def check_image(image: Tensor, position: int, channels: int) -> None:
    if not isinstance(image, Tensor):
        raise TypeError(f"detect: expected image {position} to be a tensor, but got {type(image)}")
    if image.dtype != torch.uint8 and not image.is_floating_point():
        raise TypeError(
            f"detect: expected image {position} to be uint8 or floating, but got {image.dtype}"
        )
    if image.dim() != 3 or image.shape[0] != channels or image.numel() == 0:
        raise ValueError(
            f"detect: expected image {position} of shape [{channels}, H, W] with some pixels, "
            f"but got {list(image.shape)}"
        )


def fitted_size(image: Tensor, network: Shape, letter_box: bool) -> tuple[int, int]:
    """The height and width that the image takes up in the network's input."""
    _, height, width = image.shape
    if not letter_box:
        return network.height, network.width
    if network.width * height < network.height * width:
        return max(height * network.width // width, 1), network.width
    return network.height, max(width * network.height // height, 1)


def fit_image(image: Tensor, size: tuple[int, int], network: Shape) -> Tensor:
    """Resizes to `size`, in the middle of a grey float32 `[1, C, H, W]` input."""
    pixels = image.float() / 255 if image.dtype == torch.uint8 else image.float()
    resized = F.interpolate(pixels[None], size, mode="bilinear", align_corners=True)
    rows, columns = network.height - size[0], network.width - size[1]
    margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(resized, margins, value=_BACKGROUND)
