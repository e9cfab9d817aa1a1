"""The sentiment model of Socher et al. (2013), its training epoch and its accuracy."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from batched_by_height import run_by_height, sort_by_height
from torch import Tensor, nn
from tqdm import tqdm
from treebank import CLASSES, Sentences

import torchops

NETWORKS = {
    "rntn": torchops.RNTN,
    "recursive": torchops.RecursiveNN,
    "lstm": lambda dim: torchops.TreeLSTM(dim, dim),
}
NEUTRAL = CLASSES.index("neutral")
BATCH = 25
LEARNING_RATE = 0.05
# Thousands of its elements add to each output, so larger steps make training unsteady.
TENSOR_LEARNING_RATE = 0.002
L2 = 3e-4
WORD_DEVIATION = 0.01


class SentimentModel(nn.Module):
    """Word vectors at the leaves, a recursive network above them, and a class at every node."""

    def __init__(self, num_words: int, dim: int, network: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_words, dim)
        self.network = NETWORKS[network](dim)
        self.classifier = nn.Linear(dim, len(CLASSES))
        nn.init.normal_(self.embedding.weight, std=WORD_DEVIATION)

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    def leaves(self, batch: Sentences) -> Tensor:
        return self.embedding(batch.word_ids.to(self.device, non_blocking=True))

    def forward(self, batch: Sentences) -> tuple[Tensor, Tensor]:
        """Each node's class probabilities and loss."""
        forest = batch.forest.to(self.device, non_blocking=True)
        states = _hidden(self.network(self.leaves(batch), forest))
        return torchops.node_classify(
            states, self.classifier.weight, self.classifier.bias, forest.labels
        )


def _hidden(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def fused_loss(model: SentimentModel, batch: Sentences) -> Tensor:
    return model(batch)[1].sum()


def loss_by_height(model: SentimentModel, batch: Sentences) -> Tensor:
    """The same loss in plain PyTorch."""
    levels = sort_by_height(batch.forest, model.device)
    states = _hidden(run_by_height(model.network, model.leaves(batch), levels))
    labels = batch.forest.labels.to(model.device, non_blocking=True)
    return F.cross_entropy(model.classifier(states), labels, reduction="sum")


class AdaGrad:
    """AdaGrad with an L2 penalty and a rate for each parameter, in four launches a step.

    On a GPU, torch.optim.Adagrad takes about twice as many for each different rate.
    """

    def __init__(self, rates: dict[Tensor, float], weight_decay: float) -> None:
        self.parameters, self.weight_decay = list(rates), weight_decay
        self.step_sizes = [-rate for rate in rates.values()]
        # Starting above zero saves adding an epsilon at every step.
        self.sums = [torch.full_like(parameter, 1e-20) for parameter in self.parameters]

    def minimize(self, loss: Tensor) -> None:
        """Takes one step down the gradient of `loss`."""
        gradients = torch.autograd.grad(loss, self.parameters)
        with torch.no_grad():
            torch._foreach_add_(gradients, self.parameters, alpha=self.weight_decay)
            torch._foreach_addcmul_(self.sums, gradients, gradients)
            roots = torch._foreach_sqrt(self.sums)
            torch._foreach_addcdiv_(self.parameters, gradients, roots, self.step_sizes)


def make_optimizer(model: SentimentModel) -> AdaGrad:
    rates = {
        parameter: TENSOR_LEARNING_RATE if name == "network.tensor" else LEARNING_RATE
        for name, parameter in model.named_parameters()
    }
    # The loss is a sum over the batch, so the penalty for one tree is scaled to match.
    return AdaGrad(rates, BATCH * L2)


def train_epoch(
    model: SentimentModel,
    optimizer: AdaGrad,
    sentences: Sentences,
    loss_of: Callable[[SentimentModel, Sentences], Tensor] = fused_loss,
) -> float:
    """Returns the mean loss of a node. Reading it is the only wait for the device."""
    steps, losses = -(-len(sentences.forest) // BATCH), []
    batches = sentences.shuffled_batches(BATCH)
    # A step is short enough that handing its backward pass to another thread would show.
    with torch.autograd.set_multithreading_enabled(False):
        for batch in tqdm(batches, total=steps, unit="batch", leave=False, disable=None):
            loss = loss_of(model, batch)
            optimizer.minimize(loss)
            losses.append(loss.detach())
    return torch.stack(losses).sum().item() / sentences.forest.num_nodes


class Accuracy(NamedTuple):
    """In percent. The binary figures leave out the nodes that are labelled neutral."""

    root: float
    all_nodes: float
    binary_root: float
    binary_all_nodes: float


@torch.no_grad()
def predict(model: SentimentModel, sentences: Sentences) -> Tensor:
    """`[num_nodes, classes]` probabilities, on the CPU."""
    return model(sentences)[0].cpu()


def measure_accuracy(probabilities: Tensor, forest: torchops.Forest) -> Accuracy:
    labels, roots = forest.labels, forest.roots
    exact = probabilities.argmax(1) == labels
    positive = probabilities[:, NEUTRAL + 1 :].sum(1) > probabilities[:, :NEUTRAL].sum(1)
    same_side, polar = positive == (labels > NEUTRAL), labels != NEUTRAL
    hits = exact[roots], exact, same_side[roots[polar[roots]]], same_side[polar]
    return Accuracy(*(100 * hit.double().mean().item() for hit in hits))
