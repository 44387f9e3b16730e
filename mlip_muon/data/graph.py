"""Structures as graphs: all that the potential sees of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    """One or more frames. Each pair of neighbours is listed once, and stands for two edges."""

    numbers: Tensor  # [atoms] atomic numbers
    frames: Tensor  # [atoms] the frame of each atom
    pairs: Tensor  # [pairs, 2] atom indices
    vectors: Tensor  # [pairs, 3] from the first atom to the second or its periodic image, Å
    volumes: Tensor  # [frames] Å³; infinite where a frame has no stress

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Graph":
        return Graph(*(x.to(device, non_blocking=non_blocking) for x in self))


class Labels(NamedTuple):
    """Reference values, NaN where a frame has none."""

    energy: Tensor  # [frames] eV, float64
    forces: Tensor  # [atoms, 3] eV/Å
    stress: Tensor  # [frames, 6] eV/Å³, in Voigt order and ASE's sign

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Labels":
        return Labels(*(x.to(device, non_blocking=non_blocking) for x in self))
