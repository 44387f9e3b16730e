"""`keep` in NequIP's trainer: add `{_target_: mlip_muon.nequip.Keep}` to `trainer.callbacks`."""

from typing import Any

from ase import Atoms
from lightning.pytorch import Callback
from nequip.data import AtomicDataDict, from_ase
from nequip.integrations.utils import basic_transforms
from torch import Tensor, nn

from mlip_muon.errors import InputError
from mlip_muon.optim import Auto
from mlip_muon.sensitivity.elements import known_elements
from mlip_muon.sensitivity.memory import remember
from mlip_muon.sensitivity.probes import Forces
from mlip_muon.trainers.keeping import drift_line, in_training_mode


def forces_of(model: nn.Module) -> Forces:
    """`forces(atoms)` of a NequIP or Allegro model whose type names are chemical symbols."""
    sole: Any = model["sole_model"] if isinstance(model, nn.ModuleDict) else model
    if not known_elements(sole):
        raise InputError(
            f"the model's types {list(sole.type_names)} are not chemical symbols. Write your own "
            "forces(atoms) for remember."
        )
    names, metadata = list(sole.type_names), sole.metadata
    transforms = basic_transforms(metadata, float(metadata["r_max"]), names, {x: x for x in names})

    def forces(atoms: Atoms) -> Tensor:
        data = from_ase(atoms.copy())  # without its labels
        for transform in transforms:
            data = transform(data)
        with in_training_mode(sole):
            data = sole(AtomicDataDict.to_(data, next(sole.parameters()).device))
        return data[AtomicDataDict.FORCE_KEY]

    return forces


class Keep(Callback):
    """Remember the model as the run finds it, and print the drift after each epoch."""

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """A resumed run's state is loaded after this, and brings its own memory."""
        optimizer = trainer.optimizers[0]
        if not isinstance(optimizer, Auto) or not optimizer.param_groups[0]["pretrained"]:
            raise InputError(
                "mlip_muon.nequip.Keep is for fine-tuning with Auto. Under optimizer, set "
                "`_target_: mlip_muon.Auto` and `pretrained: true`."
            )
        optimizer.keep = remember(module.model, forces_of(module.model))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero:
            module.print(drift_line(trainer.optimizers[0].keep))
