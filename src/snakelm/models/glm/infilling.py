"""GLM's training task: cut blanks out of a text, and predict them after what is left."""

import numpy as np

from snakelm.kernels import IGNORED_LABEL
from snakelm.models.architecture import Example
from snakelm.models.glm.markers import Markers

LONG_BLANK_SAMPLES = 0.7  # the others get short blanks
SHORTEST_LONG_BLANK = 0.2  # of the text
SHORT_BLANKS = 0.15  # of the text, together
MEAN_SHORT_BLANK = 3  # tokens


def infilling_example(
    text: np.ndarray, length: int, markers: Markers, random: np.random.Generator
) -> Example:
    """Exactly `length` tokens. The end of `text` is dropped to make room for the markers."""
    if random.random() < LONG_BLANK_SAMPLES:
        return _long_blank(text[: length - 2], markers, random)
    return _short_blanks(text, length, markers, random)


def _long_blank(text: np.ndarray, markers: Markers, random: np.random.Generator) -> Example:
    cut = random.integers(int(len(text) * (1 - SHORTEST_LONG_BLANK)) + 1)
    return _assemble([*text[:cut], markers.gmask], [text[cut:]], np.arange(len(text) + 2), markers)


def _short_blanks(
    text: np.ndarray, length: int, markers: Markers, random: np.random.Generator
) -> Example:
    wanted, sizes = max(1, round(SHORT_BLANKS * length)), list[int]()
    while sum(sizes) < wanted:
        sizes.append(min(max(1, random.poisson(MEAN_SHORT_BLANK)), wanted - sum(sizes)))
    text = text[: length - 2 * len(sizes) - 1]
    # Each blank goes into another gap between the tokens that stay, so no two touch.
    gaps = np.sort(random.choice(len(text) - wanted + 1, len(sizes), replace=False))

    context, fillings, taken = list[int](), [], 0
    places = gaps + np.arange(len(sizes))  # of the masks in the context
    for place, size in zip(places, sizes, strict=True):
        start = taken + place - len(context)
        context += [*text[taken:start], markers.mask]
        fillings.append(text[start : start + size])
        taken = start + size
    context += [*text[taken:], markers.eos]

    order = random.permutation(len(sizes))
    positions = [np.arange(len(context)), *(np.full(sizes[i] + 1, places[i]) for i in order)]
    return _assemble(context, [fillings[i] for i in order], np.concatenate(positions), markers)


def _assemble(
    context: list[int], fillings: list[np.ndarray], positions: np.ndarray, markers: Markers
) -> Example:
    given = (np.insert(filling, 0, markers.sop) for filling in fillings)
    expected = (np.append(filling, markers.eop) for filling in fillings)
    return {
        "tokens": np.concatenate([context, *given]),
        "labels": np.concatenate([np.full(len(context), IGNORED_LABEL), *expected]),
        "positions": positions,
        "context": np.array(len(context)),
    }
