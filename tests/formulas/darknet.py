import math

import torch
import torch.nn.functional as F

from formulas.precision import widen


def _leaky_outside(x, low, high, slope):
    """Zero from `low` to `high`, and rising at `slope` on either side."""
    return slope * (x - x.clamp(low, high))


def _stair(x):
    step = (x / 2).floor()
    return step + (x - 2 * step - 1).relu()


SMOOTH_ACTIVATIONS = {
    "linear": lambda x: x,
    "logistic": torch.sigmoid,
    "loggy": lambda x: 2 * x.sigmoid() - 1,
    "tanh": torch.tanh,
    "swish": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * F.softplus(x, threshold=50).tanh(),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
}
# The first or second derivative of each of these jumps somewhere, and only at whole numbers.
KINKED_ACTIVATIONS = {
    "relu": torch.relu,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "relie": lambda x: F.leaky_relu(x, 0.01),
    "ramp": lambda x: x.relu() + 0.1 * x,
    "relu6": lambda x: x.clamp(0, 6),
    "hardtan": lambda x: x.clamp(-1, 1),
    "hard_mish": lambda x: x / 2 * (x + 2).clamp(0, 2),
    "elu": F.elu,
    "selu": lambda x: 1.0507 * F.elu(x, 1.6732),
    "plse": lambda x: x.clamp(-4, 4) / 8 + 0.5 + _leaky_outside(x, -4, 4, 0.01),
    "lhtan": lambda x: x.clamp(0, 1) + _leaky_outside(x, 0, 1, 0.001),
    "stair": _stair,
}
ACTIVATIONS = SMOOTH_ACTIVATIONS | KINKED_ACTIVATIONS


def _per_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def _affine(x, scale, bias):
    x = x if scale is None else x * _per_channel(scale, x)
    return x if bias is None else x + _per_channel(bias, x)


def values_per_channel(x):
    return x.shape[0] * math.prod(x.shape[2:])


def channel_moments(x, correction=1):
    x, others = widen(x), (0, *range(2, x.dim()))
    mean = x.mean(others)
    squares = (x - _per_channel(mean, x)).square().sum(others)
    return mean, squares / (values_per_channel(x) - correction)


def channel_affine(x, scale=None, bias=None, activation="linear"):
    return ACTIVATIONS[activation](_affine(widen(x), scale, bias).to(x.dtype))


def batch_norm_act(
    x,
    running_mean,
    running_var,
    weight=None,
    bias=None,
    training=False,
    momentum=0.1,
    eps=1e-5,
    activation="linear",
    residual=None,
):
    """Leaves the running statistics alone: their tests compare with PyTorch's own."""
    wide = widen(x)
    mean, variance = channel_moments(wide, 0) if training else (running_mean, running_var)
    normalised = (wide - _per_channel(mean, x)) * _per_channel(widen(variance) + eps, x).rsqrt()
    output = ACTIVATIONS[activation](_affine(normalised, weight, bias).to(x.dtype))
    return output if residual is None else output + residual


def shortcut(x, source, activation="linear"):
    channels, rows, columns = map(min, x.shape[1:], source.shape[1:])

    def overlap(tensor, other):
        step = max(tensor.shape[3] // other.shape[3], 1)
        return tensor[:, :channels, : rows * step : step, : columns * step : step]

    total = x.clone()
    overlap(total, source).add_(overlap(source, x))
    return ACTIVATIONS[activation](total)


def scale_channels(x, gate, activation="linear"):
    return ACTIVATIONS[activation](x * gate)


sam = scale_channels


def upsample(x, stride, scale=1.0):
    if stride > 0:
        return scale * x.repeat_interleave(stride, 2).repeat_interleave(stride, 3)
    return scale * F.avg_pool2d(x, -stride, divisor_override=1)


def _shapes(x, stride):
    """The shapes that a move of cells into channels, and one of channels into cells, give."""
    batch, channels, height, width = x.shape
    deep = (batch, channels * stride**2, height // stride, width // stride)
    return deep, (batch, channels // stride**2, height * stride, width * stride)


def _to_depth(x, stride):
    offsets = range(stride)
    return torch.cat([x[:, :, dy::stride, dx::stride] for dy in offsets for dx in offsets], 1)


def _to_space(x, stride):
    blocks = x.unflatten(1, (stride, stride, x.shape[1] // stride**2))
    return blocks.permute(0, 3, 4, 1, 5, 2).reshape(_shapes(x, stride)[1])


def reorg(x, stride, reverse=False):
    deep, wide = _shapes(x, stride)
    return _to_space(x, stride) if reverse else _to_depth(x.reshape(wide), stride).reshape(deep)


def reorg3d(x, stride, reverse=False):
    wide = _shapes(x, stride)[1]
    return _to_space(x.reshape(wide), stride).reshape(wide) if reverse else _to_depth(x, stride)


def flatten(x):
    return x.flatten(2).mT


def unflatten(x, shape):
    return x.mT.unflatten(2, shape[-2:])


def softmax(x, dim, groups=1, temperature=1.0):
    runs = x.movedim(dim, -1).unflatten(-1, (groups, x.shape[dim] // groups))
    return (runs / temperature).softmax(-1).flatten(-2).movedim(-1, dim)


def tree_softmax(x, bounds, dim, temperature=1.0, log=False):
    function = torch.log_softmax if log else torch.softmax
    groups = (x / temperature).split(bounds.diff().tolist(), dim)
    return torch.cat([function(group, dim) for group in groups], dim)


def absolute(conditional, parents, dim=-1, log=False):
    nodes = list(conditional.unbind(dim))
    for node, parent in enumerate(parents):
        if parent >= 0:
            nodes[node] = nodes[node] + nodes[parent] if log else nodes[node] * nodes[parent]
    return torch.stack(nodes, dim)


def l2_error(prediction, truth):
    delta = truth - prediction
    return delta.square(), delta


def smooth_l1_error(prediction, truth):
    delta = truth - prediction
    return torch.where(delta.abs() < 1, delta.square(), 2 * delta.abs() - 1), delta.clamp(-1, 1)


def cross_entropy_error(prediction, truth):
    return -prediction.masked_fill(truth == 0, 1).log(), truth - prediction


def weighted_sum(a, b, s):
    return s * a if b is None else s * a + (1 - s) * b


def add_activate(a, b, c=None, activation="linear"):
    return ACTIVATIONS[activation](a + b if c is None else a + b + c)


def sum_of_products(a1, a2, b1, b2):
    return a1 * a2 + b1 * b2


def activate_multiply(a, b, activation):
    return ACTIVATIONS[activation](a) * b


def scale_add(x, alpha, beta):
    return alpha * x + beta


def suppress(x, alpha):
    return x.masked_fill(x.abs() < abs(alpha), 0)


def mask_fill(x, mask, mask_value, value=None):
    return x.masked_fill(mask == mask_value, mask_value if value is None else value)


def has_nonfinite(tensors):
    return torch.stack([~tensor.isfinite().all() for tensor in tensors]).any()


def fix_nonfinite_(x):
    replacements = 1 / torch.arange(1, x.numel() + 1, dtype=x.dtype).view(x.shape)
    return x.copy_(x.where(x.isfinite(), replacements))


def adam_update_(
    params,
    grads,
    exp_avgs,
    exp_avg_sqs,
    steps,
    *,
    lr,
    betas,
    eps,
    weight_decay,
    clamp=None,
    zero_grad=False,
):
    for param, grad, *moments, step in zip(
        params, grads, exp_avgs, exp_avg_sqs, steps, strict=True
    ):
        slope = (grad if clamp is None else grad.clamp(-clamp, clamp)) + weight_decay * param
        count = step.add_(1).item()
        first, second = (
            moment.lerp_(slope**power, 1 - beta) / (1 - beta**count)
            for power, moment, beta in zip((1, 2), moments, betas, strict=True)
        )
        param -= lr * first / (second.sqrt() + eps)
        if zero_grad:
            grad.zero_()
