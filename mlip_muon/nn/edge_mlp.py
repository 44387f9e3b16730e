"""The radial network."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from mlip_muon.nn.slices import WeightSlice, weight_slices

SILU_GAIN = 1.6765  # 1 / √E[silu(z)²] for a standard normal z


class EdgeMLP(nn.Module):
    """A SiLU network on edge features, with `widths` from its input to its output.

    It has no biases, so features that vanish at the cutoff give outputs that do. All layers
    share one flat N(0, 1) weight, scaled by 1/√fan_in in `forward` as e3nn's are.
    """

    __jit_unused_properties__ = ["weight_index_slices"]  # noqa: RUF012

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        if len(widths) < 2 or min(widths) < 1:
            raise ValueError(f"widths={widths}: give at least two, input to output, all positive.")
        self.shapes = list(pairwise(widths))
        self.sizes = [rows * cols for rows, cols in self.shapes]
        self.gains = [(SILU_GAIN if k else 1.0) / n**0.5 for k, n in enumerate(widths[:-1])]
        self.weight = nn.Parameter(torch.randn(sum(self.sizes)))

    @property
    def weight_index_slices(self) -> list[WeightSlice]:
        return weight_slices(self.shapes)

    def forward(self, features: Tensor) -> Tensor:
        """[..., widths[0]] -> [..., widths[-1]]"""
        weights = self.weight.split(self.sizes)
        for k, (rows, cols) in enumerate(self.shapes):
            if k > 0:
                features = nn.functional.silu(features)
            features = features @ (weights[k].view(rows, cols) * self.gains[k])
        return features
