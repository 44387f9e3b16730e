"""The names by which NequIP's configurations and checkpoints know our stand-ins."""

from mlip_muon.trainers.nequip import MuonParamGroups, MuonWithAuxAdam

__all__ = ["MuonParamGroups", "MuonWithAuxAdam"]
