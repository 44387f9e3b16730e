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
from mlip_muon.training.config import TrainConfig

FORMAT = 5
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
        _upgrade(content)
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


def _upgrade(content: dict[str, Any]) -> None:
    options, trainer = content["config"], content["trainer"]
    if content["format"] < 2:  # it left the peak rates to the defaults of its day
        peak = options["lr"] or {"soap": 0.07, "muon": 0.1, "adamw": 0.04}[options["optimizer"]]
        trainer["peaks"] = [peak] * len(trainer["optimizer"]["param_groups"])
    if content["format"] < 3:
        options |= {"soap_anneal": None, "soap_power": None}
    if content["format"] < 4:  # it read no declarations, and its split was blind to elements
        content["literal"] = True
        options |= dict.fromkeys(["forces_unit", "stress_unit", "head"])
        options |= {"stress_sign": "ase", "repulsion": False}
    if content["format"] < 5:
        content |= {"limits": None, "keep": None}
        options |= {"isolated_atoms": {}, "keep": False}


def _flat(options: dict[str, Any]) -> dict[str, Any]:
    model = {f"model.{key}": value for key, value in options["model"].items()}
    return {key: value for key, value in options.items() if key not in (*FREE, "model")} | model


def as_it_began(checkpoint: dict[str, Any], config: TrainConfig) -> TrainConfig:
    """Fill in what the run chose for itself, or had by the defaults of its day."""
    stored = checkpoint["config"]
    config = replace(
        config,
        optimizer=config.optimizer or stored["optimizer"],
        batch_edges=config.batch_edges or stored["batch_edges"],
        repulsion=config.repulsion and stored["repulsion"],
    )
    if not checkpoint["literal"]:
        return config
    energy, length = config.energy_unit or "eV", config.length_unit or "Angstrom"
    return replace(config, energy_unit=energy, length_unit=length)


def check_same_options(checkpoint: dict[str, Any], config: TrainConfig) -> None:
    before, now = _flat(checkpoint["config"]), _flat(asdict(config))
    if changes := [f"{k} was {v!r} and is {now[k]!r}" for k, v in before.items() if v != now[k]]:
        raise InputError(
            f"cannot resume with other options: {'; '.join(changes)}. Use the run's own, or start "
            "a new run from its model with --init."
        )


def check_same_data(checkpoint: dict[str, Any], data: dict[str, Any]) -> None:
    if checkpoint["data"] != data:
        before, now = (
            f"{x['frames']} frames, {x['atoms']} atoms, checksum {x['checksum'][:8]}"
            for x in (checkpoint["data"], data)
        )
        raise InputError(
            f"cannot resume with other data: the run had {before}, and this is {now}. Give the "
            "same files in the same order, or start a new run from its model with --init."
        )
