"""CHGNet's layers, where they are not torch's."""

from mlip_muon.optim.structure.layouts.registry import BASIS, SHIFT, no_matrices

no_matrices(SHIFT, "chgnet.AtomRef")
no_matrices(BASIS, "chgnet.RadialBessel", "chgnet.Fourier")
