"""Trains a critic with a gradient penalty, once with each of torchops' and PyTorch's MaxPool2d.

The critic learns to score noisy discs above noisy squares. The penalty pulls the norm of its input
gradient towards one, so every step differentiates the pooling twice.
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
from command_line import add_device_option, clock, positive
from torch import Tensor, nn
from tqdm import tqdm

import torchops

PENALTY_WEIGHT = 10.0
POOLS = {"torchops.MaxPool2d": torchops.MaxPool2d, "nn.MaxPool2d": nn.MaxPool2d}


@dataclass(frozen=True)
class TrainingRun:
    losses: list[float]
    seconds_per_step: float
    memory_bytes: int


def make_critic(pool: type[nn.Module]) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, 16), (16, 32), (32, 64)]:
        # Pooling before the activation gives the same values for a quarter of the activations.
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), pool(3, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1))


def draw_shapes(norm: float, batch: int, size: int, device: torch.device) -> Tensor:
    """`[batch, 1, size, size]` noisy balls of a norm: 2 gives discs, and infinity squares."""
    axis = torch.linspace(-1, 1, size, device=device)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))
    centres = 0.6 * torch.rand(batch, 2, 1, 1, device=device) - 0.3
    radii = 0.4 + 0.2 * torch.rand(batch, 1, 1, 1, device=device)
    inside = torch.linalg.vector_norm(grid - centres, norm, dim=1, keepdim=True) < radii
    return inside + 0.1 * torch.randn(batch, 1, size, size, device=device)


def critic_loss(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    """The loss of WGAN-GP (Gulrajani et al. 2017)."""
    mixed = real.lerp(fake, torch.rand_like(real[:, :, :1, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + PENALTY_WEIGHT * penalty


def bytes_saved_for_backward(critic: nn.Module, real: Tensor, fake: Tensor) -> int:
    # Holding on to each storage keeps its address from being used, and counted, for another.
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        critic_loss(critic, real, fake)
    return sum(storage.nbytes() for storage in storages.values())


def train(
    pool: type[nn.Module], steps: int, batch: int, size: int, device: torch.device
) -> TrainingRun:
    torch.manual_seed(0)
    critic = make_critic(pool).to(device)
    optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))
    losses, seconds = [], []
    for _ in tqdm(range(steps), unit="step", leave=False, disable=None):
        real, fake = (draw_shapes(norm, batch, size, device) for norm in (2, torch.inf))
        if device.type == "cuda":
            # The peak of the last step alone, without the one-off allocations of the first.
            torch.cuda.reset_peak_memory_stats(device)
        start = clock(device)
        optimizer.zero_grad()
        loss = critic_loss(critic, real, fake)
        loss.backward()
        optimizer.step()
        seconds.append(clock(device) - start)
        losses.append(loss.item())

    if device.type == "cuda":
        memory_bytes = torch.cuda.max_memory_allocated(device)
    else:
        memory_bytes = bytes_saved_for_backward(critic, real, fake)
    return TrainingRun(losses, statistics.median(seconds), memory_bytes)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive(int), default=60, help="(default: %(default)s)")
    parser.add_argument("--batch", type=positive(int), help="(default: 256 on a GPU, else 32)")
    parser.add_argument(
        "--size", type=positive(int), help="of an image's side (default: 128 on a GPU, else 32)"
    )
    add_device_option(parser)
    arguments = parser.parse_args(argv)
    on_gpu = arguments.device.type == "cuda"
    batch = arguments.batch or (256 if on_gpu else 32)
    size = arguments.size or (128 if on_gpu else 32)

    print(
        f"{arguments.steps} steps on batches of {batch} {size}x{size} images, on {arguments.device}"
    )
    if not on_gpu:
        print("The CPU allocator records no peak, so memory is the bytes saved for backward.")
    memory_title = "peak MiB" if on_gpu else "saved MiB"
    print(f"\n{'':18} {'first loss':>11} {'last loss':>11} {'ms per step':>12} {memory_title:>10}")
    for name, pool in POOLS.items():
        run = train(pool, arguments.steps, batch, size, arguments.device)
        print(
            f"{name:18} {run.losses[0]:11.4f} {run.losses[-1]:11.4f} "
            f"{1000 * run.seconds_per_step:12.2f} {run.memory_bytes / 2**20:10.2f}"
        )


if __name__ == "__main__":
    main()
