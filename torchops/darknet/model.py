"""A Darknet network as a module."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from torchops.darknet.boxes import Detections, decode
from torchops.darknet.build import IMAGES, build_layers, input_shape
from torchops.darknet.cfg import Section, read_cfg
from torchops.darknet.heads import Head
from torchops.darknet.images import check_image, fit_image, fitted_size
from torchops.darknet.layers import ConvLSTM, ImageSoftmax
from torchops.darknet.schedule import Step, schedule
from torchops.darknet.weights import Header, allocate, read_weights, write_weights


class Darknet(nn.Module):
    """The network that `load` returns. `layers[n]` is Darknet's layer n."""

    def __init__(self, net: Section, sections: Sequence[Section]) -> None:
        super().__init__()
        built = build_layers(net, sections)
        self.layers = nn.ModuleList(layer.module for layer in built)
        self.input_shape = input_shape(net)
        self.letter_box = net.flag("letter_box")
        self.header = Header()
        heads = [n for n, layer in enumerate(self.layers) if isinstance(layer, Head | ImageSoftmax)]
        self.output_layers = heads or [len(built) - 1]
        self._names = [f"[{section.kind}] at line {section.line}" for section in sections]
        self._steps = schedule(built, self.output_layers)
        self._unfused_steps = schedule(built, range(len(built)))

    def forward(self, images: Tensor) -> list[Tensor]:
        """The output of each yolo, region and softmax layer, or else of the last layer."""
        outputs = self._run(images, self._steps)
        return [outputs[index] for index in self.output_layers]

    def layer_outputs(self, images: Tensor) -> list[Tensor]:
        """The output of every layer."""
        return list(self._run(images, self._unfused_steps).values())

    def _run(self, images: Tensor, steps: list[Step]) -> dict[int, Tensor]:
        if images.dim() != 4 or images.shape[1] != self.input_shape.channels:
            raise ValueError(
                f"Darknet: expected images of shape [B, {self.input_shape.channels}, H, W], but "
                f"got {list(images.shape)}"
            )
        layers, outputs = list(self.layers), {IMAGES: images}
        for index, sources, target, released in steps:
            try:
                outputs[target] = layers[index](*[outputs[source] for source in sources])
            except (RuntimeError, ValueError) as error:
                # Keeps the error's type, which callers use to recover from a lack of memory.
                if not torch.compiler.is_dynamo_compiling():
                    error.args = (f"layer {index}, {self._names[index]}: {error}",)
                raise
            for source in released:
                del outputs[source]
        return outputs

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def detect(
        self, images: Sequence[Tensor], score_threshold: float = 0.25, nms_threshold: float = 0.45
    ) -> list[Detections]:
        """Finds objects in RGB `[3, H, W]` images of any sizes: uint8, or floats from 0 to 1.

        The images run as one batch, in eval mode, and the results are on the model's device.
        """
        heads = {n: layer for n, layer in enumerate(self.layers) if isinstance(layer, Head)}
        if not heads:
            raise ValueError("detect: the model has no [yolo] or [region] layer; call it instead")
        for name, value in ("score_threshold", score_threshold), ("nms_threshold", nms_threshold):
            if not 0 <= value <= 1:
                raise ValueError(f"detect: expected {name} from 0 to 1, but got {value}")
        network = self.input_shape
        for position, image in enumerate(images):
            check_image(image, position, network.channels)
        if len(images) == 0:
            return []

        sizes = [fitted_size(image, network, self.letter_box) for image in images]
        pairs = list(zip(images, sizes, strict=True))
        like = next(self.parameters(), images[0].new_empty(0, dtype=torch.float32))
        with self._evaluating():
            fitted = [fit_image(image.to(like.device), size, network) for image, size in pairs]
            batch = torch.cat(fitted).to(like.dtype)
            outputs = dict(zip(self.output_layers, self(batch), strict=True))
        found = []
        for position, (image, size) in enumerate(pairs):
            own = [(head, outputs[index][position]) for index, head in heads.items()]
            found.append(
                decode(own, network, size, image.shape[1:], score_threshold, nms_threshold)
            )
        return found

    def reset_state(self) -> None:
        """Starts a new sequence: every `[conv_lstm]` layer forgets its state."""
        for layer in self.layers:
            if isinstance(layer, ConvLSTM):
                layer.reset_state()

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that Darknet reads. If that fails, an existing file stays as it was."""
        write_weights(self.layers, self.header, Path(path))


def load(
    cfg_path: str | os.PathLike[str],
    weights_path: str | os.PathLike[str] | None = None,
    partial: bool = False,
) -> Darknet:
    """Builds a cfg's network on the CPU, in eval mode.

    With `partial`, the weights file may end after any layer, as a backbone's does. Layers that no
    file fills get PyTorch's initial values.
    """
    cfg = Path(cfg_path)
    net, *sections = read_cfg(cfg)
    model = Darknet(net, sections)
    if weights_path is None:
        allocate(model.layers, cfg)
    else:
        model.header = read_weights(model.layers, cfg, Path(weights_path), partial)
    return model.eval()
