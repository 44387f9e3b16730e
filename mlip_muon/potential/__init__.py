"""A compact equivariant potential."""

from mlip_muon.potential.config import ModelConfig
from mlip_muon.potential.model import Potential
from mlip_muon.potential.storage import load_potential, save_potential

__all__ = ["ModelConfig", "Potential", "load_potential", "save_potential"]
