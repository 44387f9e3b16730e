"""The `mlip-muon` command."""

from mlip_muon.cli.commands import main

__all__ = ["main"]
