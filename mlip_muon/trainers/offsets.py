"""Move a trained model's zero of energy to that of new data, before the first step.

Left to the optimizer, a difference of hundreds of eV an atom fills the loss and ruins the forces.
"""

from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from scipy import sparse
from torch import Tensor, nn

from mlip_muon.errors import InputError
from mlip_muon.trainers.frames import Frames
from mlip_muon.trainers.processes import divided, once

# In eV/atom. Two methods' binding energies differ by less, and two zeros of energy mostly by more.
OTHER_ZERO = 1.0
OUTLIER = 2.0  # median errors. A frame that is further off pulls no harder than one that far.
EXACT = 1e-3  # eV/atom. No frame within this is an outlier, however well the others fit.
ITERATIONS = 50


def robust_fit(shares: sparse.csr_array, errors: np.ndarray) -> np.ndarray:
    """Huber's regression: [frames, shifts], [frames] -> [shifts]. A NaN is no label.

    What the compositions leave open, as one molecule's do, is changed as little as can be.
    """
    offsets, is_known = np.zeros(shares.shape[1]), np.isfinite(errors)
    shares, errors = shares[is_known], errors[is_known]
    if not len(errors):
        return offsets
    present = np.unique(shares.indices)
    shares, weights = shares[:, present], np.ones(len(errors))
    for _ in range(ITERATIONS):
        weighted = sparse.csr_array(shares.multiply(weights[:, None])).T
        normal = (weighted @ shares).toarray()
        offsets[present] = np.linalg.lstsq(normal, weighted @ errors, rcond=1e-12)[0]
        distances = abs(errors - shares @ offsets[present])
        limit = max(OUTLIER * float(np.median(distances)), EXACT)
        weights = limit / np.maximum(distances, limit)
    return offsets


def energy_offsets(frames: Sequence[Atoms], predicted: Sequence[float]) -> np.ndarray:
    """[atomic numbers] in eV: what to add to a model's energy for each atom of an element.

    The model then has the frames' zero of energy. A few wrong labels do not move the fit.

    Args:
        frames: With their energies, as `get_potential_energy()` gives them.
        predicted: The model's total energy of each frame, in eV.
    """
    energies = np.asarray(predicted, float).ravel()
    if not len(frames) or len(frames) != len(energies) or not np.isfinite(energies).all():
        raise InputError(
            f"there are {len(frames)} frames and {np.isfinite(energies).sum()} finite predictions. "
            "Give some frames, and the model's total energy of each."
        )
    counts = np.array([np.bincount(x.numbers, minlength=len(chemical_symbols)) for x in frames])
    errors, sizes = [x.get_potential_energy() for x in frames] - energies, counts.sum(1)
    return robust_fit(sparse.csr_array(counts / sizes[:, None]), errors / sizes)


def _fitted(
    model: nn.Module, frames: Frames, indices: Sequence[int], count: int
) -> tuple[Tensor, float]:
    """The offsets, and the most that they change a frame's energy, in eV/atom."""

    def rows(own: Sequence[int]) -> list[tuple[sparse.csr_array, np.ndarray]]:
        found = []
        for x in frames.compared(model, own):
            entries = (1 / x.atoms.double())[x.frame].numpy(), (x.frame.numpy(), x.shift.numpy())
            found.append((sparse.csr_array(entries, (len(x.atoms), count)), x.energy_error.numpy()))
        return found

    batches, errors = zip(*divided(rows, indices), strict=True)
    shares = sparse.csr_array(sparse.vstack(batches))
    offsets = once(lambda: robust_fit(shares, np.concatenate(errors)))
    return torch.from_numpy(offsets), float(abs(shares @ offsets).max())


def has_other_zero(model: nn.Module, frames: Frames, count: int) -> bool:
    """Whether offsets to `count` shifts would do more than a change of method can explain."""
    return _fitted(model, frames, frames.sample(), count)[1] > OTHER_ZERO


def fit_offsets(model: nn.Module, frames: Frames, shifts: Tensor, is_settled: bool) -> list[str]:
    """Add to `shifts`, the model's own, what its energies lack. It returns the lines to print.

    Args:
        frames: The training frames. All are read, since an element may be in only one.
        is_settled: The shifts are the user's isolated atoms, or a resumed run's. They then stay,
            unless the frames have another zero.
    """
    if is_settled and not has_other_zero(model, frames, shifts.numel()):
        return []
    offsets, most = _fitted(model, frames, range(len(frames.dataset)), shifts.numel())
    shifts.detach().add_(offsets.view(shifts.shape).to(shifts))
    return [
        "each element's energy offset is fitted to the training frames, and stored in the model. "
        f"Energies moved by up to {most:.4g} eV/atom."
    ]
