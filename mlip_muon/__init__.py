"""Matrix optimizers that see the irrep blocks of equivariant interatomic potentials."""

from importlib import import_module
from typing import Any

from mlip_muon.optim import SOAP, Auto, Muon, make_plan, orthogonalize, param_groups

__all__ = ["SOAP", "Auto", "Muon", "make_plan", "orthogonalize", "param_groups"]

# The optimizer needs none of these, nor the ASE that some of them import.
_LAZY = {
    "accelerate": "acceleration",
    "remember": "sensitivity.memory",
    "ErrorBars": "sensitivity.error_bars",
    "energy_offsets": "trainers.offsets",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
