"""Which frames train, and which validate."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from ase.data import chemical_symbols

from mlip_muon.data import Dataset
from mlip_muon.data.likeness import Likeness
from mlip_muon.data.statistics import is_isolated
from mlip_muon.errors import InputError
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.loss import label_counts

BLOCKS, SHORTEST = 4, 10  # into which a trajectory's validation frames are cut; frames in each
MOST_UNUSED = 0.4  # of the frames

logger = logging.getLogger("mlip_muon")


def _is_labelled(dataset: Dataset) -> np.ndarray:
    return dataset.weights.sum(1) > 0


def trained_elements(dataset: Dataset) -> list[int]:
    """Those that a labelled frame shows with neighbours. A lone atom teaches only its energy."""
    teaches = _is_labelled(dataset) & (dataset.records["pairs"] > 0)
    return np.flatnonzero(dataset.composition[teaches].any(0)).tolist()


def usable(dataset: Dataset, elements: Sequence[int]) -> np.ndarray:
    """The indices of the labelled frames that a model of these elements can take."""
    others = np.setdiff1d(np.flatnonzero(dataset.composition.any(0)), elements)
    if len(others) and len(elements):
        logger.warning(
            "The model will not know %s, since no labelled frame shows it with a neighbour.",
            " or ".join(chemical_symbols[z] for z in others),
        )
    if not len(elements) and _is_labelled(dataset).any():
        raise _no_pairs(dataset)
    return np.flatnonzero(_is_labelled(dataset) & ~dataset.composition[:, others].any(1))


def split(
    dataset: Dataset, config: TrainConfig, indices: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Of `indices`, or of all: those for training and those for validation.

    Frames that are nearly the same stay on one side. Where they form a long chain, as in a
    trajectory, blocks of it validate, and the frames that border on a block are on neither side.
    Isolated atoms train, and so does the last frame of each element.
    """
    indices = np.arange(len(dataset)) if indices is None else indices
    candidates = indices[~is_isolated(dataset)[indices]]
    if len(candidates) < 2:
        raise InputError(
            f"training needs at least 2 frames besides isolated atoms, and got {len(candidates)}. "
            "Add frames."
        )
    assert config.validation_fraction
    count = min(max(round(len(candidates) * config.validation_fraction), 1), len(candidates) - 1)
    order, likeness = np.random.default_rng(config.seed).permutation(candidates), _likeness(dataset)
    tried = []
    # Where all frames are alike, as in a scan of one bond, less can be kept apart.
    for near in likeness.alike, likeness.chained, likeness.copies:
        tried.append(_hold_out(dataset, order, count, near))
        if 2 * len(tried[-1][0]) >= count:
            break
    held, unused = max(tried, key=lambda x: len(x[0]))
    if held is not tried[0][0]:
        logger.warning(
            "All frames are so alike that the validation errors will be too low for any other. "
            "Add frames, or give --validation FILE."
        )
    if held:
        return checked(dataset, config, np.setdiff1d(indices, held + unused), np.sort(held))
    raise InputError(
        "every frame is the only one of some element, or a copy of the others, so none can "
        "validate. Add frames, or give --validation FILE."
    )


def _likeness(dataset: Dataset) -> Likeness:
    return Likeness(dataset.sketches, dataset.formulas(), dataset.records["atoms"])


def _hold_out(
    dataset: Dataset, order: np.ndarray, count: int, near: Callable[[int], np.ndarray]
) -> tuple[list[int], list[int]]:
    """About `count` validation frames, from the start of `order`, and those that border on them."""
    teaches = (dataset.composition > 0) & (dataset.records["pairs"][:, None] > 0)
    left, is_free = teaches[order].sum(0), np.isin(np.arange(len(dataset)), order)
    is_tried, held, unused = ~is_free, list[int](), list[int]()
    for first in order:
        if len(held) >= count:
            break
        if is_tried[first]:
            continue
        size = min(max(count // BLOCKS, SHORTEST), count - len(held))
        block, border = _block(first, size, min(2 * size, len(order) // 2), near, is_free)
        is_tried[block + border] = True
        needed = teaches[block + border].sum(0)
        is_wasteful = len(unused) + len(border) > max(MOST_UNUSED * len(order), 2)
        if not is_wasteful and (needed < np.maximum(left, 1)).all():
            left -= needed
            is_free[block + border] = False
            held += block
            unused += border
    return held, unused


def _block(
    first: int, size: int, whole: int, near: Callable[[int], np.ndarray], is_free: np.ndarray
) -> tuple[list[int], list[int]]:
    """All frames linked to the first, if at most `whole`. Else `size`, and their border."""
    found, known, ends = [first], {first}, list[int]()
    while len(ends) < min(len(found), max(size, whole)):
        linked = near(found[len(ends)])
        found += [k for k in linked[is_free[linked]].tolist() if k not in known]
        known.update(found[ends[-1] if ends else 0 :])
        ends.append(len(found))
    return (found, []) if len(ends) == len(found) else (found[:size], found[size : ends[size - 1]])


def apart(dataset: Dataset, kept: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The `given` validation frames, but for copies of training frames."""
    likeness, is_kept = _likeness(dataset), np.isin(np.arange(len(dataset)), kept)
    is_new = [not is_kept[likeness.copies(k)].any() for k in given]
    if len(given) and not any(is_new):
        raise InputError(
            "every frame of --validation is also a training frame. Give other frames, or leave "
            "the option out."
        )
    return given[np.array(is_new, bool)]


def checked(
    dataset: Dataset, config: TrainConfig, kept: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    for name, indices in ("training", kept), ("validation", held):
        if not np.dot(label_counts(dataset.records[indices]), config.loss_weights):
            raise InputError(
                f"no {name} frame has a label with a weight in the loss. Check the weights."
            )
    if not dataset.records["pairs"][kept].any():
        raise _no_pairs(dataset)
    return kept, held


def _no_pairs(dataset: Dataset) -> InputError:
    return InputError(
        f"no two atoms are within the cutoff of {dataset.cutoff:g} Å. Check the unit of length, "
        "or raise --model.cutoff."
    )
