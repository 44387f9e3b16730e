"""Which frames train, and which validate."""

import logging
from collections.abc import Sequence

import numpy as np
from ase.data import chemical_symbols

from mlip_muon.data import Dataset
from mlip_muon.data.statistics import is_isolated
from mlip_muon.errors import InputError
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.loss import label_counts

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
    dataset: Dataset, config: TrainConfig, indices: np.ndarray | None = None, literal: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Of `indices`, or of all: those for training and those for validation.

    Isolated atoms train. So does the last frame of each element, unless the split is `literal`.
    """
    indices = np.arange(len(dataset)) if indices is None else indices
    candidates = indices[~is_isolated(dataset)[indices]]
    if len(candidates) < 2:
        raise InputError(
            f"training needs at least 2 frames besides isolated atoms, and got {len(candidates)}. "
            "Add frames."
        )
    count = min(max(round(len(candidates) * config.validation_fraction), 1), len(candidates) - 1)
    order = np.random.default_rng(config.seed).permutation(candidates)
    held = np.sort(order[:count] if literal else _dispensable(dataset, order, count))
    return checked(dataset, config, np.setdiff1d(indices, held), held)


def _dispensable(dataset: Dataset, order: np.ndarray, count: int) -> np.ndarray:
    """The first `count` frames without which each element still has a frame to learn from."""
    teaches = (dataset.composition[order] > 0) & (dataset.records["pairs"][order, None] > 0)
    left, held = teaches.sum(0), []
    for index, its in zip(order, teaches, strict=True):
        if (left[its] > 1).all():
            left -= its
            held.append(index)
            if len(held) == count:
                break
    if not held:
        raise InputError(
            "every frame is the only one of some element, so none can validate. Add frames, or "
            "give --validation FILE."
        )
    return np.array(held)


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
