"""Finds objects in photos with a Darknet model, and saves the photos with labelled boxes.

    python examples/detect.py yolov4.cfg yolov4.weights photo.jpg --names coco.names

With no files, it makes a tiny detector of coloured squares and a picture to run it on.
"""

import argparse
import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from command_line import add_device_option
from PIL import Image, ImageDraw, ImageFont, ImageOps

from torchops import darknet

COLOURS = ("red", "green", "blue")
SQUARES_CFG = """\
[net]
width=96
height=64
channels=3

[convolutional]
filters=8
size=16
stride=16
activation=linear

[yolo]
anchors=16,16
classes=3
"""


def make_demo(folder: Path) -> tuple[Path, Path, Path]:
    """Writes a cfg, its weights and a picture. A cell scores by the mean of each colour in it."""
    cfg, weights, photo = (folder / f"squares.{suffix}" for suffix in ("cfg", "weights", "png"))
    cfg.write_text(SQUARES_CFG)
    model = darknet.load(cfg)
    kernel = torch.zeros(8, 3, 16, 16)
    kernel[4] = 12 / 16**2
    kernel[5:] = 12 / 16**2 * torch.eye(3)[:, :, None, None]
    bias = torch.tensor([0.0] * 4 + [-6.0] * 4)
    model.layers[0].load_state_dict({"conv.weight": kernel, "finish.bias": bias})
    model.save_weights(weights)

    picture = Image.new("RGB", (480, 320))
    for channel, (left, top) in enumerate([(80, 80), (240, 160), (320, 80)]):
        colour = tuple(255 - 20 * channel if n == channel else 0 for n in range(3))
        picture.paste(colour, (left, top, left + 80, top + 80))
    picture.save(photo)
    return cfg, weights, photo


def read_names(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def read_photo(path: Path) -> Image.Image:
    """An upright RGB image."""
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
            if photo.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                photo = Image.fromarray((np.array(photo) // 257).astype(np.uint8))
            return photo.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None


def draw_box(photo: Image.Image, box: torch.Tensor, label: int, caption: str) -> None:
    pen, thickness = ImageDraw.Draw(photo), max(2, min(photo.size) // 200)
    font = ImageFont.load_default(7 * thickness)
    colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(0.618 * label % 1, 0.6, 1))
    limits = box.new_tensor(photo.size * 2) - 1
    left, top, right, bottom = box.nan_to_num().clamp_min(0).minimum(limits).tolist()
    pen.rectangle((left, top, right, bottom), outline=colour, width=thickness)
    corner = (left + thickness, max(top - 8 * thickness, 0))
    pen.rectangle(pen.textbbox(corner, caption, font, stroke_width=thickness), fill=colour)
    pen.text(corner, caption, "black", font)


def run(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    cfg, weights, *photos = options.files or make_demo(options.output)
    names = read_names(options.names) if options.names else () if options.files else COLOURS
    model = darknet.load(cfg, weights).to(options.device)
    classes = max(getattr(layer, "classes", 0) for layer in model.layers)
    if options.names and len(names) != classes:
        raise ValueError(f"{options.names} has {len(names)} names, for {classes} classes")

    for number, path in enumerate(photos):
        photo = read_photo(path)
        seen = photo.convert("L") if model.input_shape.channels == 1 else photo
        pixels = torch.from_numpy(np.atleast_3d(np.array(seen))).permute(2, 0, 1)
        (found,) = model.detect([pixels], options.threshold, options.nms)
        repeated = sum(other.stem == path.stem for other in photos) > 1
        saved = options.output / f"{path.stem}{f'-{number + 1}' if repeated else ''}-boxes.png"
        print(f"{path}: {len(found.labels)} found, drawn in {saved}")
        labelled = []
        for box, score, label in zip(*found, strict=True):
            caption = f"{names[label] if names else f'class {int(label)}'} {score:.2f}"
            print(f"  {caption}  at {' '.join(f'{side:.0f}' for side in box.tolist())}")
            labelled.append((box, int(label), caption))
        for entry in reversed(labelled):  # so that the best caption ends up on top
            draw_box(photo, *entry)
        photo.save(saved)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="a cfg, its weights, and photos")
    add("--names", type=Path, help="a file with one class name on each line")
    add("--threshold", type=float, default=0.25, help="the least score (default: 0.25)")
    add("--nms", type=float, default=0.45, help="the greatest overlap (default: 0.45)")
    add("--output", type=Path, default="detections", help="a folder (default: detections)")
    add_device_option(parser)
    options = parser.parse_intermixed_args(arguments)
    if len(options.files) in (1, 2):
        parser.error("expected a cfg, its weights and at least one photo, or no files")
    try:
        run(options)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
