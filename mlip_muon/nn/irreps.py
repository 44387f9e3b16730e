"""All that the package takes from e3nn."""

import torch
from torch import Tensor

# e3nn 0.4.4, which MACE pins, loads a table of constants that holds slice objects.
with torch.serialization.safe_globals([slice]):
    from e3nn.o3 import Irreps, wigner_3j

__all__ = ["Irreps", "clebsch_gordan", "natural_irreps"]


def natural_irreps(multiplicities: list[int]) -> Irreps:
    """0e + 1o + 2e + …, the parities of the spherical harmonics."""
    return Irreps([(mul, (degree, (-1) ** degree)) for degree, mul in enumerate(multiplicities)])


def clebsch_gordan(l1: int, l2: int, l3: int) -> Tensor:
    """[2 l1 + 1, 2 l2 + 1, 2 l3 + 1] in float64. Unit-variance inputs give unit variance."""
    return wigner_3j(l1, l2, l3, dtype=torch.float64) * (2 * l3 + 1) ** 0.5
