"""Features of an edge's direction."""

import torch
from torch import Tensor, nn

from mlip_muon.nn.irreps import clebsch_gordan


class SphericalHarmonics(nn.Module):
    """e3nn's spherical harmonics, each degree of norm √(2l + 1).

    The recursion is one product a degree, where explicit polynomials would fill the graph of
    the second derivative with small operations.
    """

    def __init__(self, l_max: int) -> None:
        super().__init__()
        self.l_max = l_max
        for degree in range(2, l_max + 1):
            table = clebsch_gordan(degree - 1, 1, degree)
            # Along e3nn's polar axis only m = 0 is non-zero, and there Y = √(2l + 1).
            gain = ((2 * degree + 1) / (2 * degree - 1)) ** 0.5 / table[degree - 1, 1, degree]
            self.register_buffer(f"raise_{degree}", gain * table.flatten(0, 1))

    def forward(self, directions: Tensor) -> Tensor:
        """Unit vectors [..., 3] -> [..., (l_max + 1)²]"""
        values = [torch.ones_like(directions[..., :1]), 3**0.5 * directions]
        for degree in range(2, self.l_max + 1):
            outer = (values[-1].unsqueeze(-1) * directions.unsqueeze(-2)).flatten(-2)
            values.append(outer @ getattr(self, f"raise_{degree}").to(outer.dtype))
        return torch.cat(values[: self.l_max + 1], dim=-1)
