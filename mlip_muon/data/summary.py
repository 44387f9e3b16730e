"""What was read from a file, for `mlip-muon inspect`."""

from typing import Any

import numpy as np
from ase.data import chemical_symbols

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.labels import KINDS
from mlip_muon.data.limits import CLOSEST
from mlip_muon.data.neighbours import checked_pairs
from mlip_muon.data.read import read_frames
from mlip_muon.data.sources import Sources
from mlip_muon.errors import located


def summarise(sources: Sources, config: ReadConfig) -> dict[str, Any]:
    """Counts, and each label's key, frames, mean and root mean square, in eV and Å."""
    frames, atoms, numbers = 0, 0, set()
    keys: dict[str, dict[str, None]] = {kind: {} for kind in KINDS}
    totals = {kind: np.zeros(4) for kind in KINDS}
    for frame in read_frames(sources, config):
        with located(frame.where):
            checked_pairs(frame.atoms, CLOSEST)
        frames, atoms = frames + 1, atoms + len(frame.atoms)
        numbers.update(frame.atoms.numbers.tolist())
        for kind, (key, value, _) in frame.labels.items():
            keys[kind][key] = None
            totals[kind] += 1, value.size, value.sum(), np.square(value).sum()
    labels = {
        kind: {
            "key": ", ".join(keys[kind]) or None,
            "frames": int(labelled),
            "mean": total / size if size else None,
            "rms": (squares / size) ** 0.5 if size else None,
        }
        for kind, (labelled, size, total, squares) in totals.items()
    }
    elements = [chemical_symbols[z] for z in sorted(numbers)]
    return {"frames": frames, "atoms": atoms, "elements": elements, **labels}
