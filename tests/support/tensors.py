"""Making test arguments. They start as float64 on the CPU, so every device sees the same data."""

import pytest
import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float64, torch.float32, *HALF_DTYPES)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def short_name(value):
    return str(value).removeprefix("torch.").replace(" ", "")


every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
half_dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=short_name)


def large(test):
    """Marks a test of more than 2^31 elements. `--dist loadgroup` runs these one at a time."""
    return pytest.mark.cuda(pytest.mark.large(pytest.mark.xdist_group("large")(test)))


def case(*values, kernels=False):
    """One row of a sweep. `kernels` puts it in the selection that runs under a sanitizer."""
    marks = [pytest.mark.kernels] if kernels else []
    return pytest.param(*values, id="-".join(map(short_name, values)), marks=marks)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def uniform(*shape, low=0.5, high=1.5):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def is_floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def map_tensors(transform, arguments):
    return arguments | {name: transform(value) for name, value in tensors_in(arguments).items()}


def place(arguments, device, dtype=torch.float64, float32=()):
    """Moves arguments to a device and type. Those named in `float32` are not made 16-bit."""
    placed = dict(arguments)
    for name, value in tensors_in(arguments).items():
        if value.is_floating_point():
            value = value.to(torch.float32 if name in float32 and dtype in HALF_DTYPES else dtype)
        placed[name] = value.to(device)
    return placed


def channels_last(tensor):
    """The same values with dimension 1 innermost, for any rank above 2."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def _poisoned(tensor, shape):
    """Memory around a view, filled so that reading it by mistake shows in the result."""
    return tensor.new_full(shape, torch.nan if tensor.is_floating_point() else 1)


def strided(tensor):
    return _poisoned(tensor, (*tensor.shape, 2))[..., 0].copy_(tensor)


def padded_rows(tensor):
    if tensor.dim() == 0:
        return tensor
    *rows, width = tensor.shape
    return _poisoned(tensor, (*rows, width + 3))[..., :width].copy_(tensor)


def transposed(tensor):
    reverse = tuple(reversed(range(tensor.dim())))
    return tensor.permute(reverse).contiguous().permute(reverse)


def turned(tensor):
    """The same values, with the last two dimensions swapped in memory."""
    return tensor.mT.contiguous().mT if tensor.dim() >= 2 else tensor


def misaligned(tensor):
    """The same strides, starting one element past an aligned address. `tensor` must be dense."""
    storage = _poisoned(tensor, (tensor.numel() + 2,))
    return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def expanded(tensor):
    return tensor[:1].expand_as(tensor) if tensor.dim() else tensor
