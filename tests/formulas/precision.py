import torch


def widen(tensor):
    """16-bit and boolean tensors as float32, the narrowest type that sums may run in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
