"""The one file from which a run resumes."""

import io
import pickle
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from mlip_muon.data import Dataset
from mlip_muon.errors import InputError, check_format
from mlip_muon.files import write_atomically
from mlip_muon.potential import ModelConfig
from mlip_muon.training.config import USUAL, TrainConfig
from mlip_muon.training.migration import upgrade

FORMAT = 7
# These may change on resuming. The validation frames themselves are compared.
FREE = ("compile", "device", "validation", "error_bars", "log")


def identity(config: TrainConfig, dataset: Dataset) -> dict[str, Any]:
    """What must be the same for a run to resume."""
    data = {"frames": len(dataset), "atoms": int(dataset.records["atoms"].sum())}
    return {"config": asdict(config), "data": data | {"checksum": dataset.fingerprint}}


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch would turn a full disk into an error that does not say so
    torch.save({"format": FORMAT, **content}, buffer)
    write_atomically(path, buffer.getvalue())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(str(path), content["format"], FORMAT)
        upgrade(content)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        RuntimeError,
        KeyError,
        TypeError,
        ValueError,
    ):
        raise InputError(
            f"{path} is damaged, or is not a checkpoint. Restore it from a copy, or start a new "
            "run from this one's best model with --init."
        ) from None
    return content


def _flat(options: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{key}": value for key, value in options["model"].items()}
    return {key: value for key, value in options.items() if key not in (*FREE, "model")} | model


def as_it_began(checkpoint: dict[str, Any], config: TrainConfig) -> TrainConfig:
    """Fill in what the run chose for itself, or had by the defaults of its day."""
    stored = checkpoint["config"]
    inherited = stored["isolated_atoms"] if stored["init"] else {}
    asked = {k: x for k, x in checkpoint["asked"].items() if getattr(config, k, None) is not None}
    _check_same(asked, asdict(config))
    chosen = {k: stored[k] for k in ("epochs", "compile", *USUAL) if getattr(config, k) is None}
    if checkpoint["asked"].get("extend"):
        chosen["init"] = config.init or stored["init"]
    if config.epochs is None or checkpoint["asked"].get("extend"):
        chosen["lr"] = config.lr or stored["lr"]
    if config.epochs is None or config.size:
        chosen["model"] = config.model.over(ModelConfig(**stored["model"]))
    return replace(
        config,
        **chosen,
        minutes=None,
        size=None,
        optimizer=config.optimizer or stored["optimizer"],
        batch_edges=config.batch_edges or stored["batch_edges"],
        repulsion=config.repulsion and stored["repulsion"],
        energy_unit=config.energy_unit or stored["energy_unit"],
        length_unit=config.length_unit or stored["length_unit"],
        trust_labels=stored["trust_labels"],
        isolated_atoms=inherited | config.isolated_atoms,
    )


def check_same_options(checkpoint: dict[str, Any], config: TrainConfig) -> None:
    _check_same(_flat(checkpoint["config"]), _flat(asdict(config)))


def _check_same(before: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [f"{k} was {v!r} and is {now[k]!r}" for k, v in before.items() if v != now[k]]:
        raise InputError(
            f"cannot resume with other options: {'; '.join(changes)}. Use the run's own. To go on "
            "from a finished run, give --extend, or start a new one from its model with --init."
        )


def check_same_data(checkpoint: dict[str, Any], data: dict[str, Any]) -> None:
    if checkpoint["data"] != data:
        before, now = (
            f"{x['frames']} frames, {x['atoms']} atoms, checksum {x['checksum'][:8]}"
            for x in (checkpoint["data"], data)
        )
        raise InputError(
            f"cannot resume with other data: the run had {before}, and this is {now}. Give the "
            "same files in the same order. To go on from a finished run, give --extend, or start a "
            "new one from its model with --init."
        )
