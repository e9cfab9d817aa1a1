"""Random sentiment trees, with about the sizes and heights of the Stanford treebank's."""

import random

NEUTRAL = 2
WORDS_BY_LABEL = (
    "awful dreadful",
    "dull slow",
    "not the a film story cast is and of with its ending",
    "good warm",
    "superb moving",
)
WORDS = {word: label for label, words in enumerate(WORDS_BY_LABEL) for word in words.split()}


def make_trees(count: int, seed: int) -> list[str]:
    """Bracketed lines. A phrase adds up the sentiments of its halves, and "not" reverses one."""
    generator, words = random.Random(seed), list(WORDS)

    def phrase(length: int) -> tuple[int, str]:
        if length == 1:
            word = generator.choice(words)
            return WORDS[word], f"({WORDS[word]} {word})"
        # English branches to the right, which makes its trees taller than even splits would.
        split = 1 if generator.random() < 0.4 else generator.randrange(1, length)
        (left, left_text), (right, right_text) = phrase(split), phrase(length - split)
        negated = left_text == f"({NEUTRAL} not)"
        label = 4 - right if negated else min(max(left + right - NEUTRAL, 0), 4)
        return label, f"({label} {left_text} {right_text})"

    return [phrase(round(generator.triangular(2, 45, 10)))[1] for _ in range(count)]
