"""Give a trained potential more elements."""

from collections.abc import Sequence

import torch
from ase.data import covalent_radii

from mlip_muon.nn.linear import ElementLinear
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.model import Potential
from mlip_muon.potential.repulsion import usual_core
from mlip_muon.potential.storage import restored


def with_elements(model: Potential, more: Sequence[int]) -> Potential:
    """A new element starts as the known one of the nearest size. The others predict as before."""
    known = model.elements
    elements = sorted({*known, *more})
    gaps = abs(covalent_radii[elements][:, None] - covalent_radii[list(known)])
    rows = [
        known.index(z) if z in known else int(x.argmin())
        for z, x in zip(elements, gaps, strict=True)
    ]
    state = model.state_dict()
    for name in "embedding.weight", "shifts":
        state[name] = state[name][rows]
    if model.radii is not None:
        is_old = torch.tensor([z in known for z in elements], device=model.radii.device)
        usual = model.radii.new_tensor(covalent_radii[elements])
        radii = state["radii"] = model.radii[rows].where(is_old, usual)
        tables = {"core": usual_core(radii, model.config.cutoff)}
        if model.limits is not None:  # no frame has had a new element
            empty = Limits(len(elements), model.config.cutoff).to(radii.device)
            tables |= {"limits.shortest": empty.shortest, "limits.frames": empty.frames}
            tables["limits.reach"] = empty.overlap(radii)
        for name, table in tables.items():
            state[name] = state[name][rows][:, rows].where(is_old & is_old[:, None], table)
    for name, layer in model.named_modules():
        if isinstance(layer, ElementLinear):
            parts = zip(layer.weight.detach().split(layer.sizes), layer.shapes, strict=True)
            state[f"{name}.weight"] = torch.cat([x.view(s)[:, rows].flatten() for x, s in parts])
    return restored(model.config, elements, state)
