"""Loaded models against the outputs and detections that Darknet itself gave."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from torchops import darknet

DETECTOR = "yolo-fastest-1.1"
SMALL_NETWORKS = (
    *("activations", "cfg_syntax", "conv_lstm", "maxpool", "region", "reorg", "reorg3d"),
    *("route_groups", "sam", "scale_channels", "shortcut_channels", "shortcut_sizes"),
    *("softmax_groups", "softmax_tree", "upsample", "yolo", "yolo_new_coords"),
)
every_network = pytest.mark.parametrize("name", [DETECTOR, *SMALL_NETWORKS])


@pytest.fixture
def folder(test_data, name):
    return test_data / "darknet" / (name if name == DETECTOR else f"layers/{name}")


@pytest.fixture
def model(folder):
    return darknet.load(folder / "model.cfg", folder / "model.weights").requires_grad_(False)


def arrays(path, prefix):
    with np.load(path) as stored:
        count = sum(key.startswith(prefix) for key in stored)
        keys = [prefix] if prefix in stored else [f"{prefix}{n}" for n in range(count)]
        return [torch.from_numpy(stored[key]) for key in keys]


def assert_matches(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-4, check_device=False)


@every_network
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_match_alone_and_in_a_batch(model, folder, device, layout):
    model.to(device, memory_format=layout)
    image = arrays(folder / "golden.npz", "input")[0].to(device)
    expected = arrays(folder / "golden.npz", "output")
    assert_matches(model(image), expected)
    model.reset_state()
    batch = torch.cat((image.flip(3), image)).contiguous(memory_format=layout)
    assert_matches([output[1:] for output in model(batch)], expected)


@pytest.mark.parametrize("name", SMALL_NETWORKS)
def test_every_layer_matches(model, folder):
    outputs = model.layer_outputs(*arrays(folder / "golden.npz", "input"))
    assert_matches(outputs, arrays(folder / "layers.npz", "layer"))


@every_network
def test_saving_gives_the_same_bytes(model, folder, tmp_path):
    model.to(memory_format=torch.channels_last).save_weights(tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == (folder / "model.weights").read_bytes()


@pytest.mark.parametrize("name", ["conv_lstm"])
def test_state_is_carried_until_it_is_reset(model, folder, device):
    (frames,), (expected,) = (arrays(folder / "sequence.npz", key) for key in ("inputs", "outputs"))
    model.to(device)
    for _ in range(2):
        outputs = [model(frame.view(1, *model.input_shape).to(device))[0] for frame in frames]
        assert_matches(torch.cat(outputs).view_as(expected), expected)
        model.reset_state()


@pytest.mark.parametrize("name", [DETECTOR, "region", "yolo", "yolo_new_coords"])
@pytest.mark.parametrize("stage", ["detections", "before_nms"])
def test_detections_match(model, folder, device, stage):
    record = json.loads((folder / "detections.json").read_text())
    if record["image"]:
        pixels = np.array(Image.open(folder / record["image"]).convert("RGB"))
        image = torch.from_numpy(pixels).permute(2, 0, 1)
    else:
        image = arrays(folder / "golden.npz", "input")[0][0]
    nms_threshold = record["nms_threshold"] if stage == "detections" else 1
    images = [torch.rand(3, 9, 31), image]
    _, found = model.to(device).detect(images, record["score_threshold"], nms_threshold)

    labels, scores, boxes = (
        torch.tensor([entry[key] for entry in record[stage]])
        for key in ("class_id", "score", "box")
    )
    assert_matches(found.labels, labels)
    assert_matches(found.scores, scores)
    sides = torch.tensor([record["image_width"], record["image_height"]] * 2)
    low, high = (found.boxes.cpu() / sides).chunk(2, 1)
    assert_matches(torch.cat(((low + high) / 2, high - low), 1), boxes)
