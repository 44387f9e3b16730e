"""How a MACE model is called, and its elements' energies."""

from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlip_muon.acceleration import accelerated
from mlip_muon.sensitivity.probes import Forces, Predictor, forces_only
from mlip_muon.trainers.frames import Compared


def forces_of(model: Any) -> Forces:
    """`forces(atoms)` of a MACE model's first head, which under replay is the foundation's."""
    return forces_only(predictor_of(model))


def predictor_of(model: Any, head: int = 0) -> Predictor:
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())

    def predict(atoms: Atoms) -> tuple[Tensor, Tensor]:
        frame = data.config_from_atoms(atoms)
        with tools.torch_tools.default_dtype(model.r_max.dtype):
            graph = data.AtomicData.from_config(frame, table, model.r_max.item())
        batch = tools.torch_geometric.Batch.from_data_list([graph]).to(model.r_max.device)
        batch["head"].fill_(head)
        with accelerated(model):
            found = model(batch.to_dict(), training=True)
        return found["energy"], found["forces"]

    return predict


def shifts_of(model: Any) -> Tensor:
    """[heads, elements] in eV: a view of what MACE calls E0s."""
    return torch.atleast_2d(model.atomic_energies_fn.atomic_energies)


def compare(model: Any, batch: Any) -> Compared:
    """`shift` counts within a head. MACE gives a missing label the weight zero."""
    batch = batch.to(model.r_max.device)
    found = model(batch.to_dict(), training=False)
    has_energy, has_forces = (batch.weight * batch[f"{x}_weight"] > 0 for x in ("energy", "forces"))
    return Compared(
        batch.batch,
        batch.node_attrs.argmax(1),
        found["energy"],
        batch.energy.where(has_energy, torch.nan),
        found["forces"],
        batch.forces.where(has_forces[batch.batch, None], torch.nan),
    )


def has_stated_atoms(head: Any) -> bool:
    """Whether a head's E0s are the user's own numbers, from its data file or from `--E0s`."""
    made_by_mace = "average", "foundation", "estimated"
    return bool(head.atomic_energies_dict) or str(head.E0s).lower() not in made_by_mace


def inherit_shifts(model: Any, foundation: Any, head: Any, given: np.ndarray) -> None:
    """Give a head the E0s that the user has stated, and the foundation's for all other elements.

    `given` is [heads, elements], as MACE read them. It has zero for an element that the data lack,
    and its `average` counts the binding energy a second time. Where a model has all of the
    foundation's elements, MACE then overwrites even the user's.
    """
    known = dict(zip(foundation.atomic_numbers.tolist(), shifts_of(foundation)[0], strict=True))
    row = model.heads.index(head.head_name)
    for k, z in enumerate(model.atomic_numbers.tolist()):
        is_stated = has_stated_atoms(head) and (z in head.z_table.zs or given[row, k] != 0)
        shifts_of(model)[row, k] = given[row, k] if is_stated else known[z]
