"""The repulsion of two nuclei, which takes the network's place where no training data reach."""

import torch
from torch import Tensor

# As shares of the sum of two covalent radii. Triple bonds lie near 0.78, and uranyl's at 0.67.
INNER, OUTER = 0.5, 0.6
# Ziegler, Biersack and Littmark, The Stopping and Range of Ions in Solids (1985).
SCREENING = (0.18175, 3.1998), (0.50986, 0.94229), (0.28022, 0.4029), (0.02817, 0.20162)
SCREENING_LENGTH = 0.4685  # Å
COULOMB = 14.399645  # eV Å


def zbl(lengths: Tensor, charges: Tensor) -> Tensor:
    """[pairs] in Å, and [pairs, 2] atomic numbers -> [pairs] in eV."""
    x = lengths * charges.pow(0.23).sum(1) / SCREENING_LENGTH
    screening = sum(share * torch.exp(-rate * x) for share, rate in SCREENING)
    return COULOMB * charges[:, 0] * charges[:, 1] / lengths * screening


def usual_core(radii: Tensor, cutoff: float) -> Tensor:
    """[elements] -> [elements, elements] in Å: where the core begins, unless data lie inside."""
    return (OUTER * (radii + radii[:, None])).clamp(max=cutoff)


def core_share(lengths: Tensor, core: Tensor) -> Tensor:
    """[pairs] in Å -> [pairs]: 0 outside the `core`, and 1 from `INNER / OUTER` of it inwards."""
    return smooth_step((1 - lengths / core) / (1 - INNER / OUTER))


def smooth_step(t: Tensor) -> Tensor:
    """From 0 at t = 0 to 1 at t = 1, with two continuous derivatives, as the cutoff has."""
    t = t.clamp(0, 1)
    return t**3 * (10 + t * (6 * t - 15))
