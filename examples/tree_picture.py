"""Draws a tree with the sentiment that is predicted at each node."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor
from treebank import CLASSES

from torchops import Forest

SIGNS = ("−−", "−", "0", "+", "++")
COLOURS = colormaps["RdBu"]([0.2, 0.35, 0.5, 0.65, 0.8])


def save_tree_picture(path: Path, tree: Forest, predicted: Tensor) -> None:
    """`predicted` holds a class for each node of the one tree."""
    across, up = [float(leaf) for leaf in range(tree.num_leaves)], [0] * tree.num_leaves
    for left, right in tree.children.tolist():
        across.append((across[left] + across[right]) / 2)
        up.append(1 + max(up[left], up[right]))

    size = max(7, 0.6 * tree.num_leaves), 2.2 + 0.45 * up[-1]
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for parent, (left, right) in enumerate(tree.children.tolist(), tree.num_leaves):
        corners = left, parent, right
        axes.plot([across[n] for n in corners], [up[n] for n in corners], color="0.6", zorder=1)
    classes = predicted.tolist()
    axes.scatter(across, up, s=420, c=COLOURS[classes], edgecolors="0.3", clip_on=False)
    for x, y, sentiment in zip(across, up, classes, strict=True):
        axes.text(x, y, SIGNS[sentiment], ha="center", va="center", fontsize="small")
    # A word may hold dollar signs, which would otherwise start a formula.
    axes.set_xticks(range(tree.num_leaves), tree.words, rotation=35, ha="right", parse_math=False)
    axes.set(yticks=[], ylim=(-0.5, up[-1] + 0.5), frame_on=False)
    axes.tick_params(length=0)
    axes.set_title(f"Predicted: {CLASSES[classes[-1]]}. Labelled: {CLASSES[int(tree.labels[-1])]}.")
    key = [Patch(fc=c, ec="0.3", label=name) for c, name in zip(COLOURS, CLASSES, strict=True)]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path, dpi=110)
