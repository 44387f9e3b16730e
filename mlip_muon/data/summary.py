"""What was read from a file, for `mlip-muon inspect`."""

from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.consistency import check_consistency
from mlip_muon.data.dataset import Dataset
from mlip_muon.data.labels import KINDS
from mlip_muon.data.limits import CLOSEST
from mlip_muon.data.read import warn_of
from mlip_muon.data.sources import Sources


def summarise(sources: Sources, config: ReadConfig) -> dict[str, Any]:
    """Counts, and each label's key, frames, mean and root mean square, in eV and Å.

    It warns of all that `train` would refuse, so that the sizes can be seen.
    """
    doubts: list[str] = []

    def doubt(kind: str, message: str) -> None:
        doubts.append(kind)
        warn_of(kind, message)

    dataset = Dataset(sources, CLOSEST, config, dtype=torch.float64, doubt=doubt)
    if not doubts:
        check_consistency(dataset, doubt)
    rows, labels = dataset.records, {}
    for kind, weights in zip(KINDS, dataset.weights.T, strict=True):
        frames, totals = np.flatnonzero(weights).tolist(), np.zeros(3)
        for value in map(dataset.forces, frames) if kind == "forces" else [rows[kind][frames]]:
            totals += value.size, value.sum(), np.square(value).sum()
        size, total, squares = totals.tolist()
        labels[kind] = {
            "key": ", ".join(dataset.keys[kind]) or None,
            "frames": len(frames),
            "mean": total / size if size else None,
            "rms": (squares / size) ** 0.5 if size else None,
        }
    elements = [chemical_symbols[z] for z in np.flatnonzero(dataset.composition.any(0))]
    return {"frames": len(rows), "atoms": int(rows["atoms"].sum()), "elements": elements, **labels}
