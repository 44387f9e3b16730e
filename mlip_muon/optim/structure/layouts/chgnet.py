"""CHGNet's layers, where they are not torch's."""

from mlip_muon.optim.structure.layouts.registry import BASIS, RESCALE, no_matrices

no_matrices(RESCALE, "chgnet.AtomRef")
no_matrices(BASIS, "chgnet.RadialBessel", "chgnet.Fourier")
