"""How a SevenNet model is called."""

from typing import Any

import torch
from ase import Atoms
from torch import Tensor

from mlip_muon.acceleration import accelerated
from mlip_muon.errors import InputError
from mlip_muon.sensitivity.probes import Forces, Predictor, forces_only
from mlip_muon.trainers.frames import Compared
from mlip_muon.trainers.keeping import in_mode


def forces_of(model: Any) -> Forces:
    """`forces(atoms)` of a SevenNet model."""
    return forces_only(predictor_of(model))


def predictor_of(model: Any) -> Predictor:
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph

    if model.modal_map:
        raise InputError(
            "this SevenNet has several modalities, and it is open which one to keep. Write a "
            "forces(atoms) that chooses one, for remember."
        )

    def predict(atoms: Atoms) -> tuple[Tensor, Tensor]:
        graph = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(atoms, model.cutoff))
        takes_batches = model.is_batch_data
        model.set_is_batch_data(False)
        try:
            with in_mode(model, training=True), accelerated(model):
                found = model(graph.to(next(model.parameters()).device))
        finally:
            model.set_is_batch_data(takes_batches)
        return found["inferred_total_energy"], found["inferred_force"]

    return predict


def trained_elements(model: Any) -> list[int] | None:
    """Atomic numbers, where the shifts tell them.

    Under `chemical_species: univ` every element has weights, but SevenNet leaves a shift of zero
    to those that its data lacked.
    """
    shifts = model.rescale_atomic_energy.shift
    if 0 not in model.type_map or shifts.shape != (len(model.type_map),):
        return None
    return [z for z, k in model.type_map.items() if z and shifts[k] != 0] or None


def compare(model: Any, batch: Any) -> Compared:
    shifts = model.rescale_atomic_energy.shift  # [1], [elements] or [modalities, elements]
    found = model(batch.to(shifts.device))
    frame = found["batch"]
    shift = found["atom_type"] if shifts.shape[-1] > 1 else torch.zeros_like(frame)
    if shifts.ndim == 2:
        shift = shift + shifts.shape[1] * found["modal_type"][frame]
    energy, label = (found[x].view(-1) for x in ("inferred_total_energy", "total_energy"))
    return Compared(frame, shift, energy, label, found["inferred_force"], found["force_of_atoms"])
