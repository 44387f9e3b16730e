"""Matrix optimizers that see the irrep blocks of equivariant interatomic potentials."""

from mlip_muon.optim import SOAP, Auto, Muon, make_plan, orthogonalize, param_groups

__all__ = ["SOAP", "Auto", "Muon", "make_plan", "orthogonalize", "param_groups"]
