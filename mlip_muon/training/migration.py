"""Older checkpoints, brought to today's format as they are loaded."""

import logging
import math
from typing import Any

import numpy as np
import torch

from mlip_muon.data import Dataset
from mlip_muon.data.statistics import is_isolated
from mlip_muon.training.config import TrainConfig

logger = logging.getLogger("mlip_muon")


def upgrade(content: dict[str, Any]) -> None:
    """All but the split, which takes the data."""
    options, trainer = content["config"], content["trainer"]
    if content["format"] < 2:  # it left the peak rates to the defaults of its day
        peak = options["lr"] or {"soap": 0.07, "muon": 0.1, "adamw": 0.04}[options["optimizer"]]
        trainer["peaks"] = [peak] * len(trainer["optimizer"]["param_groups"])
    if content["format"] < 3:
        options |= {"soap_anneal": None, "soap_power": None}
    if content["format"] < 4:
        options |= dict.fromkeys(["forces_unit", "stress_unit", "head"])
        options |= {"stress_sign": "ase", "repulsion": False}
    if content["format"] < 5:
        content |= {"limits": None, "keep": None}
        options |= {"isolated_atoms": {}, "keep": False}
    if content["format"] < 6:  # what it has trained on is not refused now
        options |= {"forces_sign": "force", "charge": None, "spin": None, "trust_labels": True}
        content["split"] = None
    if content["format"] < 7:
        options |= {"minutes": None, "size": None, "output_scale": 1.0}
        content |= {"asked": {"minutes": None, "size": None}, "frames": None}


def add_split(content: dict[str, Any], dataset: Dataset, count: int, config: TrainConfig) -> None:
    """Before format 6 the split was not stored, but drawn from the first `count` frames anew."""
    takes_all = content["format"] < 4 or content.get("literal", False)  # whatever their weights
    is_usable = dataset.weights.any(1) | takes_all
    is_usable &= dataset.composition[:, content["elements"]].sum(1) == dataset.records["atoms"]
    usable = np.flatnonzero(is_usable)
    usable, held = usable[usable < count], usable[usable >= count]
    if not config.validation:
        order = np.random.default_rng(config.seed).permutation(
            usable[~is_isolated(dataset)[usable]]
        )
        share = content["config"]["validation_fraction"]
        size = min(max(round(len(order) * share), 1), len(order) - 1)
        held = np.sort((order if takes_all else _dispensable(dataset, order))[:size])
    kept = np.setdiff1d(usable, held)
    content["split"] = torch.from_numpy(kept), torch.from_numpy(held)
    if content["data"]["checksum"] != dataset.fingerprint and _has_its_frames(content, dataset):
        logger.warning(
            "These are the run's frames, but their labels differ, as they do if it passed over "
            "declared units, weights or a free_energy. It goes on with them as they are read now."
        )
        content["data"]["checksum"] = dataset.fingerprint
        content["losses"] = math.inf, math.inf  # they were of other labels


def _dispensable(dataset: Dataset, order: np.ndarray) -> np.ndarray:
    """The frames without which each element still has one to learn from."""
    teaches = (dataset.composition[order] > 0) & (dataset.records["pairs"][order, None] > 0)
    left, held = teaches.sum(0), []
    for index, its in zip(order, teaches, strict=True):
        if (left[its] > 1).all():
            left -= its
            held.append(index)
    return np.array(held, int)


def _has_its_frames(content: dict[str, Any], dataset: Dataset) -> bool:
    """A new model has the exact mean number of neighbours in its training frames."""
    rows = dataset.records[content["split"][0].numpy()]
    neighbours = max(2 * rows["pairs"].sum() / max(rows["atoms"].sum(), 1), 1.0)
    is_equal = neighbours == content["trainer"]["model"]["neighbours"].item()
    size = len(dataset), dataset.records["atoms"].sum()
    is_as_large = size == (content["data"]["frames"], content["data"]["atoms"])
    return is_as_large and (is_equal or bool(content["config"]["init"]))
