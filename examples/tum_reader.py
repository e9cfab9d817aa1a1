"""Reads a folder in the layout of the TUM RGB-D benchmark.

`rgb.txt` and `depth.txt` list `timestamp filename`, and the optional `groundtruth.txt` lists
`timestamp tx ty tz qx qy qz qw`. The three run on their own clocks and are matched by time.
"""

import bisect
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from rgbd import Frame, Intrinsics, Recording
from torch import Tensor

FREIBURG1_INTRINSICS = (517.3, 516.5, 318.6, 255.3)
FREIBURG1_SIZE = (640, 480)
DEPTH_UNITS_PER_METRE = 5000.0
MAX_TIME_DIFFERENCE = 0.02  # seconds

Entry = TypeVar("Entry")


def read_recording(
    folder: Path,
    intrinsics: Intrinsics | None = None,
    depth_scale: float = DEPTH_UNITS_PER_METRE,
) -> Recording:
    """The colour images that have a depth image close in time; freiburg1's camera by default."""

    def parse_filename(text: str) -> Path:
        path = folder / text.replace("\\", "/")
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        return path

    images = _read_list(folder / "rgb.txt", "timestamp filename", parse_filename)
    depths = _read_list(folder / "depth.txt", "timestamp filename", parse_filename)
    track = folder / "groundtruth.txt"
    poses = (
        _read_list(track, "timestamp tx ty tz qx qy qz qw", _parse_pose) if track.exists() else []
    )

    matches = [
        (image, depth, _nearest(poses, time))
        for time, image in images
        if (depth := _nearest(depths, time)) is not None
    ]
    if not matches:
        raise ValueError(
            f"{folder}: none of the {len(images)} images of rgb.txt is within "
            f"{MAX_TIME_DIFFERENCE} s of one of the {len(depths)} images of depth.txt"
        )
    with Image.open(matches[0][0]) as first:
        size = first.size
    if intrinsics is None and size != FREIBURG1_SIZE:
        raise ValueError(
            f"{folder}: the default intrinsics are for 640x480 images and these are "
            f"{size[0]}x{size[1]}; give the camera's own"
        )

    def load_frame(index: int) -> Frame:
        image, depth, pose = matches[index]
        return Frame(
            _read_grey(image, size),
            _read_depth(depth, size) / depth_scale,
            None if pose is None else _pose_matrix(pose),
        )

    return Recording(intrinsics or FREIBURG1_INTRINSICS, len(matches), load_frame)


def _read_list(path: Path, layout: str, parse: Callable[[str], Entry]) -> list[tuple[float, Entry]]:
    """The lines of a list, in order of time. `parse` reads what follows the timestamp."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    entries = []
    for number, line in enumerate(lines, start=1):
        # As in the benchmark's own tools, commas separate fields too.
        content = line.partition("#")[0].replace(",", " ").strip()
        if not content:
            continue
        try:
            time, *rest = content.split(maxsplit=1)
            if not rest:
                raise ValueError("there is only one field")
            entries.append((_parse_number(time), parse(rest[0])))
        except ValueError as error:
            raise ValueError(
                f"{path}, line {number}: expected '{layout}', got {line.strip()!r}: {error}"
            ) from error
    return sorted(entries, key=lambda entry: entry[0])


def _parse_number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


def _parse_pose(text: str) -> list[float]:
    pose = [_parse_number(field) for field in text.split()]
    if len(pose) != 7:
        raise ValueError(f"there are {len(pose) + 1} fields")
    if not math.isclose(math.hypot(*pose[3:]), 1, abs_tol=0.05):
        raise ValueError("the quaternion does not have length 1")
    return pose


def _nearest(entries: list[tuple[float, Entry]], time: float) -> Entry | None:
    after = bisect.bisect(entries, time, key=lambda entry: entry[0])
    neighbours = entries[max(after - 1, 0) : after + 1]
    close = [entry for entry in neighbours if abs(entry[0] - time) <= MAX_TIME_DIFFERENCE]
    return min(close, key=lambda entry: abs(entry[0] - time))[1] if close else None


def _pose_matrix(pose: list[float]) -> Tensor:
    x, y, z, w = (value / math.hypot(*pose[3:]) for value in pose[3:])
    cross = torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]], dtype=torch.float64)
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] += 2 * w * cross + 2 * cross @ cross
    matrix[:3, 3] = torch.tensor(pose[:3], dtype=torch.float64)
    return matrix


def _open_image(path: Path, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(path) as image:
            image.load()
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    if image.size != size:
        raise ValueError(
            f"{path} is {image.width}x{image.height}, but the first colour image is "
            f"{size[0]}x{size[1]}"
        )
    return image


def _read_grey(path: Path, size: tuple[int, int]) -> Tensor:
    image = _open_image(path, size)
    white = 65535 if _is_16_bit(image) else 255
    return torch.from_numpy(np.array(image.convert("F"))).unsqueeze(0) / white


def _read_depth(path: Path, size: tuple[int, int]) -> Tensor:
    image = _open_image(path, size)
    if not _is_16_bit(image):
        raise ValueError(f"{path}: depth must be a 16-bit grey image, got mode {image.mode}")
    return torch.from_numpy(np.array(image, dtype=np.float32))


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")
