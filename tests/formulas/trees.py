import torch
import torch.nn.functional as F

from formulas.precision import widen


def tensor_compose(left, right, tensor, weight, bias=None):
    x = torch.cat([left, right], -1)
    total = F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    if tensor is not None:
        total = total + F.linear((x[..., :, None] * x[..., None, :]).flatten(-2), tensor.flatten(1))
    return total.tanh()


def node_classify(states, weight, bias=None, target=None):
    logits = widen(F.linear(states, weight, None if bias is None else bias.to(states.dtype)))
    probabilities, surprise = logits.softmax(1).to(states.dtype), -logits.log_softmax(1)
    if target is None:
        return probabilities, None
    if target.is_floating_point():
        loss = (target * surprise).sum(1)
    else:
        loss = surprise.gather(1, target.clamp_min(0)[:, None])[:, 0].where(target >= 0, 0)
    return probabilities, loss.to(states.dtype)


def recursive_network(leaves, children, weight, bias, tensor=None):
    """One node at a time. `children` is a list of pairs of node numbers."""
    states = list(leaves)
    for left, right in children:
        states.append(tensor_compose(states[left], states[right], tensor, weight, bias))
    return torch.stack(states)


def tree_lstm(leaves, children, weight_leaf, bias_leaf, weight, bias):
    i, u, o = F.linear(leaves, weight_leaf, bias_leaf).chunk(3, 1)
    leaf_cells = i.sigmoid() * u.tanh()
    hiddens, cells = list(o.sigmoid() * leaf_cells.tanh()), list(leaf_cells)
    for left, right in children:
        gates = F.linear(torch.cat([hiddens[left], hiddens[right]]), weight, bias)
        i, forget_left, forget_right, u, o = gates.chunk(5)
        kept = forget_left.sigmoid() * cells[left] + forget_right.sigmoid() * cells[right]
        cells.append(kept + i.sigmoid() * u.tanh())
        hiddens.append(o.sigmoid() * cells[-1].tanh())
    return torch.stack(hiddens), torch.stack(cells)
