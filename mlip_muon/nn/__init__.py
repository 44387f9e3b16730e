"""Equivariant blocks that state the layout of their own weights."""

from mlip_muon.nn.edge_mlp import EdgeMLP
from mlip_muon.nn.linear import IrrepsLinear

__all__ = ["EdgeMLP", "IrrepsLinear"]
