"""What the table says about one operator or module."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from support.tensors import is_floating, place

import torchops

# The promises that an operator may be exempt from, by giving a reason in `Operator.exempt`.
EXEMPTIBLE = {
    "any_batch",
    "autocast_promotes",
    "channels_last",
    "backward_kernels",
    "non_finite",
    "only_asked_gradients",
    "own_kernels",
    "own_gpu_kernels",
}
NOT_AN_IMAGE = {"channels_last": "no output is an image"}


@dataclass(frozen=True)
class Operator:
    name: str
    formula: Callable
    # (batch, size) -> float64 CPU arguments by name. `batch` is the first dimension of every
    # tensor that has one, and `size` sets one or more of the others.
    sample: Callable
    # (argument, value) pairs that must be refused when put into the default sample.
    refuses: tuple
    # Tells apart several entries for one operator.
    variant: str = ""
    # Floating arguments that are not differentiated.
    constant: tuple = ()
    # Arguments that may be float32 beside 16-bit ones.
    float32: tuple = ()
    # The narrowest type of each argument that has one.
    at_least: dict = field(default_factory=dict)
    # Tensors that may have any real type.
    any_type: tuple = ()
    # Tensors that may be on the CPU beside GPU ones.
    may_be_on_cpu: tuple = ()
    # Tensors that describe a structure, which makes no sense expanded or mapped over.
    structure: tuple = ()
    # Whether to call torch.ops, because the Python function takes an object for those tensors.
    through_ops: bool = False
    # Whether a backward pass scatters with atomics on the GPU.
    atomics: bool = False
    # Images that forward and backward together copy to another size, keeping their layout.
    resized: int = 0

    exempt: dict = field(default_factory=dict)

    def __post_init__(self):
        if unknown := self.exempt.keys() - EXEMPTIBLE:
            raise ValueError(f"{self.name} is exempt from unknown promises: {unknown}")

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def has_kernels_on(self, device):
        return torch.device(device).type == "cpu" or "own_gpu_kernels" not in self.exempt

    @property
    def function(self):
        return getattr(torch.ops.torchops if self.through_ops else torchops, self.name)

    def arguments(self, device, dtype=torch.float64, *, batch=2, size=3):
        return self.placed(self.sample(batch, size), device, dtype)

    def placed(self, arguments, device, dtype, float32=()):
        placed = place(arguments, device, dtype, float32)
        for name in self.at_least.keys() & arguments.keys():
            placed[name] = arguments[name].to(
                device, torch.promote_types(dtype, self.at_least[name])
            )
        return placed

    def differentiable(self, arguments):
        floating = (name for name, value in arguments.items() if is_floating(value))
        return [name for name in floating if name not in self.constant]


@dataclass(frozen=True)
class Procedure:
    """An operator without derivatives, which may take lists of tensors and change them."""

    name: str
    formula: Callable
    # (batch, size) -> float64 CPU arguments by name. Tensors of other types keep their type.
    sample: Callable

    def __str__(self):
        return self.name

    @property
    def function(self):
        return getattr(torchops, self.name)


@dataclass(frozen=True)
class Module:
    name: str
    # The constructor's arguments, or a function that makes them.
    settings: dict | Callable
    # () -> float64 CPU tensors to call it with.
    sample: Callable

    def __str__(self):
        return self.name

    def build(self, device):
        settings = self.settings() if callable(self.settings) else self.settings
        module = getattr(torchops, self.name)(**settings).to(device, torch.float64)
        return module, [tensor.to(device) for tensor in self.sample()]
