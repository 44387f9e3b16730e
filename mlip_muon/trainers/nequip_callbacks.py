"""For NequIP's `trainer.callbacks`, where they go by their names in `mlip_muon.nequip`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from nequip.data import AtomicDataDict
from nequip.model import ModelFromCheckpoint

from mlip_muon.acceleration import accelerate
from mlip_muon.errors import InputError
from mlip_muon.optim import Auto
from mlip_muon.trainers.frames import Frames
from mlip_muon.trainers.keeping import drift_line, remember_once, start_options
from mlip_muon.trainers.nequip_model import compare, forces_of, scale_shift_of
from mlip_muon.trainers.offsets import fit_offsets, has_other_zero
from mlip_muon.trainers.report import Report

__all__ = ["Accelerate", "FitOffsets", "Keep", "forces_of"]

LOADERS = "ModelFromCheckpoint", "ModelFromPackage"
MODIFIER = "modify_PerTypeScaleShift"


def _sections(config: Any) -> Iterator[Mapping[str, Any]]:
    """Every mapping in a model's configuration, since builders nest."""
    if isinstance(config, Mapping):
        yield config
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from _sections(part)


def _frames(data: Any, kind: str) -> Frames:
    size = getattr(data, f"{kind}_dataloader_config").get("batch_size") or 1
    dataset = getattr(data, f"{kind}_dataset")[0]
    return Frames(dataset, AtomicDataDict.batched_from_list, size, compare)


def _give_each_element_a_shift(module: Any, layer: Any) -> None:
    """As NequIP's modifier does, with which a checkpoint's model is built from now on.

    The modifier itself would put new parameters in the place of the optimizer's.
    """
    count = len(layer.type_names)
    if len(layer.shifts) == count or not layer.has_scales:  # it needs both shifts and scales
        return
    layer.shifts, layer.shifts_shortcut = layer.shifts.repeat(count, 1), False
    if len(layer.scales) < count:
        layer.scales, layer.scales_shortcut = layer.scales.repeat(count, 1), False
    module.hparams["model"] = {
        "_target_": "nequip.model.modify",
        "model": module.hparams["model"],
        "modifiers": [{"modifier": MODIFIER, "scales_trainable": layer.scales_trainable}],
    }


class Accelerate(Callback):
    """`accelerate` the model. As a callback, it leaves no trace in the model's configuration."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if trainer.strategy.root_device.type == "cpu":
            accelerate(module.model, quiet=not trainer.is_global_zero)


class FitOffsets(Callback):
    """Fit a trained model's energy offsets to the data, and end with the errors before and after.

    It leaves the shifts of a new model as they are.
    """

    _report: Report | None = None

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """A resumed run has its weights by now. Its optimizer's state is loaded after this."""
        ours = [x for x in trainer.callbacks if isinstance(x, FitOffsets)]
        if self is not ours[0]:  # `Keep` is listed as well
            return
        targets = (str(x.get("_target_")) for x in _sections(module.hparams["model"]))
        if any(x.endswith(LOADERS) for x in targets) or any(isinstance(x, Keep) for x in ours):
            self._fit(trainer, module)
            optimizer = trainer.optimizers[0]
            if isinstance(optimizer, Auto):
                stated = module.optimizer_config
                for group in optimizer.param_groups:
                    group.update({k: x for k, x in start_options(True).items() if k not in stated})
        if trainer.is_global_zero:
            self._report = Report(module.model, _frames(trainer.datamodule, "val"), "validation")

    def _fit(self, trainer: Any, module: Any) -> None:
        frames, layer = _frames(trainer.datamodule, "train"), scale_shift_of(module.model)
        if layer is None:
            if has_other_zero(module.model, frames, 1):
                raise InputError(
                    "the training frames have another zero of energy than the model, which has no "
                    "per_type_energy_shifts to store it in. Subtract it from their energies."
                )
            return
        sections = _sections(module.hparams["model"])
        is_stated = any(x.get("modifier") == MODIFIER and x.get("shifts") for x in sections)
        _give_each_element_a_shift(module, layer)
        is_settled = is_stated or trainer.ckpt_path is not None
        before = layer.shifts.detach().clone()
        for line in fit_offsets(module.model, frames, layer.shifts, is_settled):
            module.print(f"mlip-muon: {line}")
        if hasattr(module, "ema"):  # it has a copy of trainable shifts, and that one is saved
            for average, p in zip(module.ema.ema_weights, module.model.parameters(), strict=True):
                if p is layer.shifts:
                    average += p.detach() - before

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        saver = trainer.checkpoint_callback
        if self._report and saver and (found := saver.best_model_path or saver.last_model_path):
            path = str(Path(found).resolve())
            saved = ModelFromCheckpoint(path).to(trainer.strategy.root_device)
            calculator = "nequip.integrations.ase:NequIPCalculator._from_saved_model"
            print(f"mlip-muon: {self._report.closing(saved, calculator, repr(path))}")


class Keep(FitOffsets):
    """Also remember the model as the run finds it, and print the drift after each epoch."""

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """A resumed run's state brings its own memory."""
        optimizer = trainer.optimizers[0]
        if not isinstance(optimizer, Auto):
            raise InputError(
                "mlip_muon.nequip.Keep is for fine-tuning with Auto. Under optimizer, set "
                "`_target_: mlip_muon.Auto`."
            )
        super().on_fit_start(trainer, module)
        optimizer.keep = remember_once(module.model, forces_of(module.model))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero:
            module.print(drift_line(trainer.optimizers[0].keep))
