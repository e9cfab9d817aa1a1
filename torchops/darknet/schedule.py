"""Orders a network's work: which shortcuts are fused, and when each output is freed."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torchops.darknet.build import Layer
from torchops.darknet.layers import Convolutional, Sum


class Step(NamedTuple):
    """Calls `layer` on the outputs `sources`, to give the output of layer `target`."""

    layer: int
    sources: tuple[int, ...]
    target: int
    released: tuple[int, ...] = ()


def _is_plain_sum(layer: Layer) -> bool:
    module = layer.module
    return isinstance(module, Sum) and module.activation == "linear" and len(layer.sources) == 2


def schedule(layers: Sequence[Layer], kept: Collection[int]) -> list[Step]:
    """Steps that leave the outputs of the layers `kept`, and nothing else."""
    uses = Counter([*kept, *(source for layer in layers for source in layer.sources)])
    steps: list[Step] = []
    for index, layer in enumerate(layers):
        before = layers[index - 1]
        if (
            _is_plain_sum(layer)
            and isinstance(before.module, Convolutional)
            and uses[index - 1] < 2
        ):
            steps[-1] = Step(index - 1, (*before.sources, layer.sources[1]), index)
        else:
            steps.append(Step(index, layer.sources, index))

    needed = set(kept)
    for position, step in reversed(list(enumerate(steps))):
        released = {*step.sources, step.target} - needed
        needed |= released
        steps[position] = step._replace(released=tuple(released))
    return steps
