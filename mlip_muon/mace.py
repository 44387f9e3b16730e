"""`python -m mlip_muon.mace` is `mlip-muon-mace`."""

from mlip_muon.trainers.mace import forces_of, main

__all__ = ["forces_of", "main"]

if __name__ == "__main__":
    main()
