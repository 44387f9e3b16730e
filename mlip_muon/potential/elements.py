"""Give a trained potential more elements."""

from collections.abc import Sequence

import torch
from ase.data import covalent_radii

from mlip_muon.nn.linear import ElementLinear
from mlip_muon.potential.limits import Limits
from mlip_muon.potential.model import Potential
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
        is_old, usual = torch.tensor([z in known for z in elements]), covalent_radii[elements]
        state["radii"] = torch.where(is_old, model.radii[rows], torch.tensor(usual))
    if model.limits is not None:  # no frame has had a new element
        is_pair_old = is_old & is_old[:, None]
        for name, empty in Limits(len(elements), model.config.cutoff).state_dict().items():
            if empty.ndim:
                old = state[f"limits.{name}"][rows][:, rows]
                state[f"limits.{name}"] = old if name == "reach" else old.where(is_pair_old, empty)
    for name, layer in model.named_modules():
        if isinstance(layer, ElementLinear):
            parts = zip(layer.weight.detach().split(layer.sizes), layer.shapes, strict=True)
            state[f"{name}.weight"] = torch.cat([x.view(s)[:, rows].flatten() for x, s in parts])
    return restored(model.config, elements, state)
