"""What the parameters of each kind of module are. A new layer needs one function here."""

from mlip_muon.optim.structure.layouts import cuequivariance, e3nn, mace, nequip, own, torch

__all__ = ["cuequivariance", "e3nn", "mace", "nequip", "own", "torch"]
