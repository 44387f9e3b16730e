"""What the parameters of each kind of module are. A new layer needs one function here."""

from mlip_muon.optim.structure.layouts import (  # noqa: F401  (importing them registers them)
    chgnet,
    cuequivariance,
    e3nn,
    fairchem,
    mace,
    mattersim,
    nequip,
    own,
    sevennet,
    torch,
)
