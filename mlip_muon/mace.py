"""`python -m mlip_muon.mace` is `mlip-muon-mace`."""

from mlip_muon.trainers.mace import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
