"""Seeing which torchops operators run, the internal backward ones included."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from support.derivatives import backward_pass, named_outputs, with_leaves


@dataclass
class Call:
    operator: torch._ops.OpOverload
    args: tuple
    kwargs: dict
    outputs: list

    def with_one_tensor_changed(self, variants):
        """The call's (args, kwargs), once for each variant of each of its tensors."""
        leaves, structure = tree_flatten((self.args, self.kwargs))
        for position, leaf in enumerate(leaves):
            for variant in variants(leaf) if torch.is_tensor(leaf) else ():
                changed = [*leaves[:position], variant, *leaves[position + 1 :]]
                yield tree_unflatten(changed, structure)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "torchops":
            outputs = [value for value in tree_leaves(result) if torch.is_tensor(value)]
            self.calls.append(Call(operator, args, kwargs or {}, outputs))
        return result


def record_passes(function, arguments, constant=(), only=None):
    """The torchops calls of the forward, backward and second backward passes, as three lists.

    `only` maps a pass (1 or 2) to the one argument whose gradient that pass asks for.
    """
    arguments, leaves = with_leaves(arguments, constant)
    with Recorder() as recorder:
        latest = named_outputs(function(**arguments))
    passes = [recorder.calls]
    for level in (1, 2):
        name = (only or {}).get(level)
        asked = {name: leaves[name]} if name else leaves
        with Recorder() as recorder:
            latest, probes = backward_pass(latest, asked, create_graph=level == 1)
        passes.append(recorder.calls)
        leaves = leaves | probes
    return passes


def record_calls(function, arguments, constant=()):
    """The calls of all three passes, detached so that they can be replayed."""
    calls = [call for calls in record_passes(function, arguments, constant) for call in calls]
    for call in calls:
        call.args, call.kwargs = tree_map_only(
            torch.Tensor, torch.Tensor.detach, (call.args, call.kwargs)
        )
    return calls
