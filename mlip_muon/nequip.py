"""The names by which NequIP's configurations and checkpoints know our stand-ins."""

from importlib import import_module
from typing import Any

from mlip_muon.trainers.nequip import MuonParamGroups, MuonWithAuxAdam

__all__ = ["MuonParamGroups", "MuonWithAuxAdam"]


def __getattr__(name: str) -> Any:
    """The callbacks and `forces_of` need NequIP itself, which the others do not."""
    if name not in ("Accelerate", "FitOffsets", "Keep", "forces_of"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("mlip_muon.trainers.nequip_callbacks"), name)
