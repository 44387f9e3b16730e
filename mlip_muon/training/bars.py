"""A potential's error bars: making them at the end of a run, and seeing how well they hold."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms

from mlip_muon.data import Dataset
from mlip_muon.potential import Potential
from mlip_muon.potential.bars import new_bars
from mlip_muon.sensitivity.error_bars import (
    DRAWS,
    ENOUGH_FRAMES,
    FEWEST_FRAMES,
    MOST_FRAMES,
    PROBES,
    STRAYS,
    ErrorBars,
)
from mlip_muon.training.config import TrainConfig

CHECKED_FRAMES, CONFIDENCE = 200, 0.9
NEEDS = f"they need training and validation frames with forces, {FEWEST_FRAMES} in all."

logger = logging.getLogger("mlip_muon")


class _Frames(Sequence[Atoms]):
    """Frames of a data set with their forces, read when they are asked for."""

    def __init__(self, dataset: Dataset, indices: np.ndarray) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        index = self.indices[position]
        atoms = self.dataset.structure(index)
        atoms.arrays["forces"] = self.dataset.batch([index])[1].forces.numpy()
        return atoms


def with_forces(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    return indices[(dataset.weights[indices, 1] > 0) & (dataset.records["pairs"][indices] > 0)]


def make_bars(
    model: Potential, dataset: Dataset, kept: np.ndarray, held: np.ndarray, config: TrainConfig
) -> ErrorBars | None:
    """Calibrated on the validation frames."""
    kept, held = with_forces(dataset, kept), with_forces(dataset, held)
    if not can_calibrate(kept, held):
        logger.warning("No error bars are made: %s", NEEDS)
        return None
    assert config.epochs
    probes = _probes(config.epochs, len(kept))
    return calibrated_bars(model, dataset, kept, held, probes, config.seed % 2**32)


def _probes(epochs: float, kept: int) -> int:
    return int(np.clip(epochs * kept // 2, 8, PROBES))  # a short run stays short


def evaluations(epochs: float, kept: int, held: int) -> float:
    """The cost of `make_bars` for so many frames, in evaluations of one frame's forces."""
    probes = _probes(epochs, kept)
    frames = min(max(held, ENOUGH_FRAMES), MOST_FRAMES, kept + held) + STRAYS
    return 1.7 * probes + 1.5 * min(probes / 2, kept) + (DRAWS + 3) * frames


def can_calibrate(kept: np.ndarray, held: np.ndarray) -> bool:
    return bool(len(kept) and len(held)) and len(kept) + len(held) >= FEWEST_FRAMES


def calibrated_bars(
    model: Potential,
    dataset: Dataset,
    kept: np.ndarray,
    held: np.ndarray,
    probes: int = PROBES,
    seed: int = 0,
) -> ErrorBars:
    """Of the training and the validation frames at these indices, which have forces."""
    training = _Frames(dataset, kept)
    return new_bars(model, training, probes, seed).calibrate(_Frames(dataset, held), training)


def bars_and_errors(bars: ErrorBars, model: Potential, dataset: Dataset) -> list[np.ndarray]:
    """[2, atoms] in eV/Å for each of up to `CHECKED_FRAMES`, spread evenly over the data."""
    indices = with_forces(dataset, np.arange(len(dataset)))
    places = np.linspace(0, len(indices) - 1, min(len(indices), CHECKED_FRAMES)).round()
    found = []
    for index in indices[places.astype(int)]:
        graph, labels = dataset.batch([index])
        with torch.no_grad():
            errors = model(graph.to(model.shifts.device)).forces.cpu() - labels.forces
        found.append(np.stack([bars(dataset.structure(index)), errors.norm(dim=1).numpy()]))
    return found


def scores(frames: list[np.ndarray], factor: float) -> dict[str, Any]:
    """Of what `bars_and_errors` gives. The bound is the bar times `factor`."""
    bars, errors = np.concatenate(frames, 1)
    by_frame = np.array([np.square(x).mean(1) for x in frames]).T
    return {
        "frames": len(frames),
        "mean_bar": float(bars.mean()),
        "mean_error": float(errors.mean()),
        "bound_factor": factor,
        "inside_bound": float((errors <= factor * bars).mean()),
        "correlation_by_atom": _rank_correlation(bars, errors),
        "correlation_by_frame": _rank_correlation(*by_frame),
    }


def _rank_correlation(x: np.ndarray, y: np.ndarray) -> float | None:
    from scipy.stats import spearmanr  # slow to import

    return float(spearmanr(x, y).statistic) if np.ptp(x) and np.ptp(y) else None


def verdict(found: dict[str, Any]) -> str:
    atom, frame = (
        "-" if (x := found[f"correlation_by_{kind}"]) is None else f"{x:.2f}"
        for kind in ("atom", "frame")
    )
    return (
        f"Error bars, on {found['frames']} frames: {found['inside_bound']:.0%} of the force errors "
        f"lie inside the {CONFIDENCE:.0%} bound, which is {found['bound_factor']:.2f} bars.\n"
        f"The mean bar is {1000 * found['mean_bar']:.1f} meV/Å, and the mean error "
        f"{1000 * found['mean_error']:.1f}. Rank correlation: {atom} by atom, {frame} by frame."
    )
