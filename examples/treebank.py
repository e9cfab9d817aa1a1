"""Reads a folder of treebank files once, and cuts batches from the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchops import Forest

CLASSES = ("very negative", "negative", "neutral", "positive", "very positive")
SPLITS = ("train", "dev", "test")
UNKNOWN_WORD = 0


@dataclass(frozen=True)
class Sentences:
    """Trees on the CPU, and the number of each leaf's word in the vocabulary."""

    forest: Forest
    word_ids: Tensor

    def select(self, trees: Tensor) -> "Sentences":
        forest = self.forest.select(trees)
        return Sentences(forest, self.word_ids.index_select(0, forest.leaf_origin))

    def shuffled_batches(self, size: int) -> Iterator["Sentences"]:
        return map(self.select, torch.randperm(len(self.forest)).split(size))


def read_trees(path: Path) -> Forest:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            forest = Forest.parse(lines)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if len(forest) == 0:
        raise ValueError(f"{path} has no trees")
    for label in forest.labels.aminmax():
        if not 0 <= label < len(CLASSES):
            raise ValueError(f"{path}: labels must be 0 to {len(CLASSES) - 1}, got {int(label)}")
    return forest


def make_vocabulary(forest: Forest) -> dict[str, int]:
    words = dict.fromkeys(word.lower() for word in forest.words)
    return {word: number for number, word in enumerate(words, UNKNOWN_WORD + 1)}


def look_up_words(forest: Forest, vocabulary: dict[str, int]) -> Sentences:
    word_ids = [vocabulary.get(word.lower(), UNKNOWN_WORD) for word in forest.words]
    return Sentences(forest, torch.tensor(word_ids))
