"""Going on from a finished run, with more time or more frames."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlip_muon.data import Dataset
from mlip_muon.errors import InputError
from mlip_muon.potential import Potential
from mlip_muon.training import split
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.metrics import as_metrics, error_sums, predictions

FEWEST_NEW = 10  # frames, for some of them to validate
LONGEST = 10  # times a trained model's steps, which is about as long as a short run's are
SAMPLE = 64  # frames


class Earlier(NamedTuple):
    """The checksums of a finished run's frames."""

    kept: np.ndarray
    held: np.ndarray
    unused: np.ndarray

    @classmethod
    def of(cls, checkpoint: dict[str, Any], folder: Path) -> "Earlier":
        if checkpoint["trainer"]["position"]["epoch"] < checkpoint["config"]["epochs"]:
            raise InputError(f"the run in {folder} has not finished. Give --resume first.")
        if checkpoint["frames"] is None:
            raise InputError(
                f"the run in {folder} is from an older release, and has no record of its frames. "
                "Start a new run from its model with --init."
            )
        frames, (kept, held) = (checkpoint["frames"].numpy(), checkpoint["split"])
        kept, held = frames[kept.numpy()], frames[held.numpy()]
        return cls(kept, held, np.setdiff1d(frames, np.concatenate([kept, held])))

    def check_present(self, dataset: Dataset) -> None:
        if missing := np.isin(self.kept, dataset.checksums, invert=True).sum():
            raise InputError(
                f"{missing} of the run's {len(self.kept)} training frames are not in these files, "
                "and the model would forget them. Give the run's files as well as the new ones. To "
                "train on the new ones alone, start a new run with --init."
            )

    def split(
        self, dataset: Dataset, config: TrainConfig, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Old frames stay on their side, since one that has trained cannot validate."""
        kept, held, unused = (indices[np.isin(dataset.checksums[indices], x)] for x in self)
        new = np.setdiff1d(indices, np.concatenate([kept, held, unused]))
        if len(new) >= FEWEST_NEW or not len(held):
            new, more = split.split(dataset, config, new)
            held = np.union1d(held, more)
        kept = np.union1d(kept, new)
        held = split.apart(dataset, kept, np.setdiff1d(held, kept))
        return split.checked(dataset, config, kept, held)


def from_its_model(config: TrainConfig, model: Path) -> TrainConfig:
    if config.size:
        raise InputError("a run that goes on keeps its network. Leave size out.")
    return replace(config, init=str(model))


def multiplier(error: float | None, card: dict[str, Any]) -> float:
    """Auto's `lr`, for a model with this force RMSE in eV/Å on the frames that it goes on with.

    Short steps are best for more of the same, and too slow for frames of a new kind.
    """
    before = ((card.get("errors") or {}).get("validation") or {}).get("forces_rmse")
    return float(np.clip(round(error / before), 1, LONGEST)) if error and before else 1.0


def with_multiplier(
    config: TrainConfig, model: Potential, card: dict[str, Any], dataset: Dataset, kept: np.ndarray
) -> TrainConfig:
    if config.lr or config.keep or config.optimizer != "auto":
        return config
    frames = kept[:: -(-len(kept) // SAMPLE)]
    found = as_metrics(len(frames), error_sums(predictions(model, dataset, frames)))
    return replace(config, lr=multiplier(found["forces_rmse"], card))
