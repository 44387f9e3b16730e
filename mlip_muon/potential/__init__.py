"""A compact equivariant potential."""

from mlip_muon.potential.config import ModelConfig
from mlip_muon.potential.forces import forces_of
from mlip_muon.potential.model import Potential
from mlip_muon.potential.storage import load_potential, save_potential

__all__ = ["ModelConfig", "Potential", "forces_of", "load_potential", "save_potential"]
