"""Matrix optimizers that see the irrep blocks of equivariant interatomic potentials."""

from importlib import import_module
from typing import Any

from mlip_muon.optim import SOAP, Auto, Muon, make_plan, orthogonalize, param_groups

__all__ = ["SOAP", "Auto", "Muon", "make_plan", "orthogonalize", "param_groups"]

# These need ASE, which the optimizer does not, so they are imported when they are asked for.
_LAZY = {
    "remember": "sensitivity.memory",
    "ErrorBars": "sensitivity.error_bars",
    "energy_offsets": "trainers.offsets",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
