"""The training loss."""

import numpy as np
import torch
from torch import Tensor

from mlip_muon.data.graph import Graph, Labels
from mlip_muon.potential.derivatives import Prediction

# Errors in eV/atom, eV/Å and eV/Å³ below which the loss turns from linear to quadratic.
# Every step shifts the energy a little; a loss that stayed steep for it would drown the forces.
SOFTNESS = (0.1, 0.01, 0.01)


def label_counts(records: np.ndarray) -> tuple[int, int, int]:
    """How many energies, forces and stresses these frames have."""
    return (
        np.isfinite(records["energy"]).sum(),
        records["atoms"][np.isfinite(records["forces_squared"])].sum(),
        np.isfinite(records["stress"][:, 0]).sum(),
    )


def term_weights(records: np.ndarray, weights: tuple[float, float, float]) -> Tensor:
    """[3]: each term's weight, over the number of its labels in these frames."""
    counts = label_counts(records)
    return torch.tensor(
        [w / max(n, 1) for w, n in zip(weights, counts, strict=True)], dtype=torch.float64
    )


def loss(
    prediction: Prediction, graph: Graph, labels: Labels, weights: Tensor, emphasis: Tensor
) -> Tensor:
    """The weighted lengths of the errors in energy per atom, in each force and in each stress.

    `weights` are the terms', [3], and `emphasis` the frames' own, [frames, 3]. The loss is a sum
    over frames, so the parts of a batch add up to the whole.
    """
    atoms = torch.zeros_like(labels.energy).index_add(
        0, graph.frames, torch.ones_like(prediction.energies)
    )
    errors = (
        (_error(prediction.energy, labels.energy) / atoms).unsqueeze(1),
        _error(prediction.forces, labels.forces),
        _error(prediction.stress, labels.stress),
    )
    factors = emphasis[:, 0], emphasis[graph.frames, 1], emphasis[:, 2]
    terms = [
        (((error.square().sum(1) + soft**2).sqrt() - soft) * factor.to(error.dtype)).sum().double()
        for error, soft, factor in zip(errors, SOFTNESS, factors, strict=True)
    ]
    return (torch.stack(terms) * weights).sum()


def _error(value: Tensor, label: Tensor) -> Tensor:
    """Zero where the label is missing."""
    return torch.where(label.isnan(), 0, value - label)
