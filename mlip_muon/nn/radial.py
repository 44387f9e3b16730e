"""Features of an edge's length."""

import math

import torch
from torch import Tensor


def radial_basis(lengths: Tensor, cutoff: float, count: int, bessel: Tensor) -> Tensor:
    """Sine waves under a smooth envelope: [...] in Å -> [..., count].

    They vanish from the cutoff on, with two derivatives. The envelope is that of Gasteiger et
    al., arXiv 2003.03123, with p = 6. Where the scalar `bessel` is true they are that paper's
    Bessel functions, whose growth as 1/r gives large errors on bonds shorter than any in training.
    """
    x = (lengths / cutoff).clamp(max=1.0).unsqueeze(-1)
    # 1 − 28x⁶ + 48x⁷ − 21x⁸, factored so that float32 does not cancel near the cutoff.
    envelope = (1 - x) ** 3 * (1 + x * (3 + x * (6 + x * (10 + x * (15 + x * 21)))))
    waves = math.pi * torch.arange(1, count + 1, dtype=x.dtype, device=x.device)
    return torch.sin(waves * x) * (envelope / torch.where(bessel, x, 2.0))
