"""Max pooling through the 0/1 matrix M, with M[o, i] = 1 where window o selects input cell i."""

import torch
import torch.nn.functional as F

from formulas.precision import widen


class EmptyWindowError(ValueError):
    """The settings leave a window with no input cell."""


def _per_dimension(setting, dims):
    return (setting,) * dims if isinstance(setting, int) else tuple(setting)


def _windows(tensor, fill, dims, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """[..., *input sizes] to [..., *output sizes, cells of a window in row-major order]."""
    settings = (kernel_size, stride or kernel_size, padding, dilation)
    settings = zip(*(_per_dimension(setting, dims) for setting in settings), strict=True)
    for axis, (kernel, step, pad, gap) in enumerate(settings, start=tensor.dim() - dims):
        length, extent = tensor.shape[axis], (kernel - 1) * gap + 1
        count = (length + 2 * pad - extent + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= length + pad:
            count -= 1
        padded = F.pad(tensor.movedim(axis, -1), (pad, pad + step), value=fill).movedim(-1, axis)
        tensor = padded.unfold(axis, extent, step).narrow(axis, 0, count)[..., ::gap]
    return tensor.flatten(-dims)


def _select(input, dims, ties, **settings):
    """The index that each window reports, and the ones of M as (output, input) positions."""
    plane = input.shape[-dims:]
    positions = _windows(torch.arange(plane.numel()).view(plane), -1, dims, **settings)
    if (positions < 0).all(-1).any():
        raise EmptyWindowError
    values = _windows(widen(input.detach()), -torch.inf, dims, **settings)
    maximum = values.amax(-1, keepdim=True)
    tied = (values == maximum) & (positions >= 0)
    # A maximum over booleans finds the first true one.
    first = tied.max(-1, keepdim=True).indices
    last_nan = values.shape[-1] - 1 - values.isnan().flip(-1).max(-1, keepdim=True).indices
    winner = torch.where(maximum.isnan(), last_nan, first)
    positions = positions.expand(values.shape)
    selected = (tied if ties == "all" else torch.zeros_like(tied)).scatter(-1, winner, True)
    outputs, _ = selected.flatten(0, -2).nonzero(as_tuple=True)
    planes = outputs // values.shape[-dims - 1 : -1].numel()
    inputs = planes * plane.numel() + positions[selected]
    return positions.gather(-1, winner).squeeze(-1), (outputs, inputs)


def _multiply(ones, vector, shape):
    outputs, inputs = ones
    terms = widen(vector).flatten()[inputs]
    return terms.new_zeros(shape.numel()).index_add(0, outputs, terms).view(shape).to(vector.dtype)


class _Displacement(torch.autograd.Function):
    """x - x.detach(), but zero for infinities and NaN too."""

    @staticmethod
    def forward(ctx, input):
        return torch.zeros_like(input)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def max_pool(dims, input, return_indices=False, ties="first", **settings):
    indices, ones = _select(input, dims, ties, **settings)
    maximum = input.detach().flatten(-dims).gather(-1, indices.flatten(-dims)).view(indices.shape)
    output = maximum + _multiply(ones, _Displacement.apply(input), indices.shape)
    return (output, indices) if return_indices else output


def max_pool_grad_grad(input, output, grad_grad_input, kernel_size, ties="first", **settings):
    dims = input.dim() - 2 if isinstance(kernel_size, int) else len(kernel_size)
    _, ones = _select(input, dims, ties, kernel_size=kernel_size, **settings)
    return _multiply(ones, grad_grad_input, output.shape)
