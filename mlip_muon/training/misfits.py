"""The frames that a finished model could not fit."""

import numpy as np
import torch

from mlip_muon.data import Dataset
from mlip_muon.data.statistics import OUTLYING, SMALL_ENERGY
from mlip_muon.potential import Potential
from mlip_muon.training.distributed import Team
from mlip_muon.training.metrics import predictions

# No smaller error is worth a look: eV in a frame, eV/Å, and a share of the frame's own forces.
SMALL_TOTAL, SMALL_FORCE, SMALL_SHARE = 0.1, 0.1, 0.25
NAMED = 10  # frames


def frame_errors(model: Potential, dataset: Dataset, indices: np.ndarray, team: Team) -> np.ndarray:
    """[frames, 2]: the energy's label less its prediction in eV, and the forces' RMSE in eV/Å.

    NaN where there is no label. Every process must call this.
    """
    errors, mine = (
        torch.zeros(len(indices), 2, dtype=torch.float64),
        slice(team.rank, None, team.size),
    )
    found = []
    for prediction, graph, labels in predictions(model, dataset, indices[mine]):
        squares = (labels.forces - prediction.forces).double().square().mean(1)
        sums = torch.zeros_like(labels.energy).index_add(0, graph.frames, squares)
        found.append(torch.stack([labels.energy - prediction.energy, sums], 1))
    if found:
        errors[mine] = torch.cat(found).cpu()
    energy, squares = team.total(errors).numpy().T
    return np.column_stack([energy, np.sqrt(squares / dataset.records["atoms"][indices])])


def misfits(dataset: Dataset, indices: np.ndarray, errors: np.ndarray) -> str | None:
    """Of what `frame_errors` gives: the frames whose errors are far beyond the others', as text."""
    rows, sizes = dataset.records[indices], np.abs(errors)
    sizes[:, 0] /= rows["atoms"]
    usual = [np.median(x[np.isfinite(x)]) if np.isfinite(x).any() else 0 for x in sizes.T]
    small = (
        np.maximum(SMALL_ENERGY, SMALL_TOTAL / rows["atoms"]),
        np.fmax(SMALL_FORCE, SMALL_SHARE * np.sqrt(rows["forces_squared"] / rows["atoms"] / 3)),
    )
    excess = np.nan_to_num(sizes / np.maximum(OUTLYING * np.array(usual), np.transpose(small)))
    worst = np.argsort(-excess.max(1), kind="stable")[: np.count_nonzero(excess.max(1) > 1)]
    if not len(worst):
        return None
    lines = [
        f"The model could not fit {len(worst)} of {len(indices)} frames: their errors are over "
        f"{OUTLYING} times the usual. Check their labels, or add frames like them."
    ]
    for k in worst[:NAMED]:
        energy, forces = errors[k]
        side = "above" if energy > 0 else "below"
        parts = [f"its energy is {abs(energy):.3g} eV {side} the model's"]
        parts += [f"its forces are off by {forces:.3g} eV/Å"]
        said = (part for part, x in zip(parts, excess[k], strict=True) if x > 1)
        lines.append(f"  {dataset.places[indices[k]]}: {', and '.join(said)}")
    return "\n".join(lines + [f"  and {len(worst) - NAMED} more"] * (len(worst) > NAMED))
