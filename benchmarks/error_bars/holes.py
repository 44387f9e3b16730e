"""Squeezed crystals and dimers, and the test errors, without and with a model's limits."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.error_bars.cases import DATA, frames_of, trained
from benchmarks.shipped_models import deepest_hole
from mlip_muon.data import Dataset
from mlip_muon.training import evaluate
from mlip_muon.training.setup import widened_limits

COLUMNS = ["data", "limits", "lowest crystal, eV/atom", "lowest dimer, eV/atom"]
COLUMNS += ["force RMSE, meV/Å"]


def rows(name: str, folder: Path, kept: Path) -> Iterator[list]:
    """The energies are the lowest of the four models, and the errors their mean."""
    models = [trained("ours", name, k, folder, kept) for k in range(4)]
    frames = frames_of(folder, name)
    dataset = Dataset(frames["train"], models[0].config.cutoff)
    limits = widened_limits(models[0], dataset, np.arange(len(dataset)))
    for own in None, limits:
        holes, errors = [], []
        for model in models:
            model.limits = own
            holes.append(deepest_hole(model, limits, frames["train"]))
            tests = [frames[test] for test in DATA[name].tests]
            errors.append([1000 * evaluate(model, test)["forces_rmse"] for test in tests])
        lowest = [f"{x:.2f}" for x in np.min(holes, 0)]
        yield [name, bool(own), *lowest, " and ".join(f"{x:.1f}" for x in np.mean(errors, 0))]
