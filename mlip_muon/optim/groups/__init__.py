"""Parameter groups: how they are made, completed with options, joined later, and loaded."""

from mlip_muon.optim.groups.split import param_groups, split_groups

__all__ = ["param_groups", "split_groups"]
