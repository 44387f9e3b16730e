"""How a NequIP or Allegro model is called, and its elements' energies."""

from typing import Any

import torch
from ase import Atoms
from nequip.data import AtomicDataDict, from_ase
from nequip.integrations.utils import basic_transforms
from torch import Tensor, nn

from mlip_muon.acceleration import accelerated
from mlip_muon.errors import InputError
from mlip_muon.sensitivity.known_elements import known_elements
from mlip_muon.sensitivity.probes import Forces, Predictor, forces_only
from mlip_muon.trainers.frames import Compared
from mlip_muon.trainers.keeping import in_mode


def sole_model(model: nn.Module) -> Any:
    return model["sole_model"] if isinstance(model, nn.ModuleDict) else model


def forces_of(model: nn.Module) -> Forces:
    """`forces(atoms)` of a NequIP or Allegro model whose type names are chemical symbols."""
    return forces_only(predictor_of(model))


def predictor_of(model: nn.Module) -> Predictor:
    sole = sole_model(model)
    if not known_elements(sole):
        raise InputError(
            f"the model's types {list(sole.type_names)} are not chemical symbols. Write your own "
            "forces(atoms) for remember."
        )
    names, metadata = list(sole.type_names), sole.metadata
    transforms = basic_transforms(metadata, float(metadata["r_max"]), names, {x: x for x in names})

    def predict(atoms: Atoms) -> tuple[Tensor, Tensor]:
        data = from_ase(atoms.copy())  # without its labels
        for transform in transforms:
            data = transform(data)
        with in_mode(sole, training=True), accelerated(sole):
            data = sole(AtomicDataDict.to_(data, next(sole.parameters()).device))
        return data[AtomicDataDict.TOTAL_ENERGY_KEY], data[AtomicDataDict.FORCE_KEY]

    return predict


def scale_shift_of(model: nn.Module) -> Any:
    """By its name, since a packaged model brings its own classes. None if it has no shifts."""
    found: list[Any] = [x for x in model.modules() if type(x).__name__ == "PerTypeScaleShift"]
    return found[-1] if found and found[-1].has_shifts else None


def compare(model: nn.Module, batch: dict[str, Tensor]) -> Compared:
    batch = AtomicDataDict.to_(batch, next(model.parameters()).device)
    found = sole_model(model)(dict(batch))
    energy, forces = found[AtomicDataDict.TOTAL_ENERGY_KEY], found[AtomicDataDict.FORCE_KEY]
    types, layer = batch[AtomicDataDict.ATOM_TYPE_KEY].view(-1), scale_shift_of(model)
    return Compared(
        batch[AtomicDataDict.BATCH_KEY],
        types if layer is not None and len(layer.shifts) > 1 else torch.zeros_like(types),
        energy.view(-1),
        batch.get(AtomicDataDict.TOTAL_ENERGY_KEY, energy * torch.nan).view(-1),
        forces,
        batch.get(AtomicDataDict.FORCE_KEY, forces * torch.nan),
    )
