"""What a trained model's file says of its origin, and the text of `mlip-muon inspect MODEL`."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from mlip_muon.data.sources import Sources
from mlip_muon.data.statistics import reference_energies
from mlip_muon.potential import Potential
from mlip_muon.tables import table
from mlip_muon.tensor_file import fingerprint
from mlip_muon.training.config import USUAL, TrainConfig
from mlip_muon.training.loop import Trainer
from mlip_muon.training.metrics import Metrics, error_table


def file_names(data: Sources) -> list[str]:
    """With no folders, since a model is passed on to others."""
    listed = data if isinstance(data, list | tuple) else [data]
    return [Path(x).name for x in listed if isinstance(x, str | PathLike)]


def card(
    model: Potential, trainer: Trainer, files: list[str], errors: dict[str, Metrics] | None
) -> dict[str, Any]:
    config, dataset = trainer.config, trainer.dataset
    usual, options = asdict(TrainConfig(compile=False)) | USUAL, asdict(config)
    options["validation"] = file_names(config.validation)
    options["init"] = config.init and Path(config.init).name
    origin = {"files": files, "frames": len(trainer.indices), "checksum": dataset.fingerprint}
    origin["options"] = {k: x for k, x in options.items() if x != usual[k] and k != "model"}
    isolated = sorted(reference_energies(dataset, config.references).keys() & model.elements)
    return {"weights": fingerprint(model), "isolated": isolated, "origin": origin, "errors": errors}


def as_text(found: dict[str, Any]) -> str:
    """Of what `describe` gives. Users' words are quoted, so that none can pass for a line."""
    lines = [
        f"elements: {', '.join(found['elements'])}",
        "cutoff: {cutoff:g} Å\nnetwork: {layers} layers of width {width}, l_max {l_max}; "
        "{weights:,} weights in {dtype}".format(**found),
        f"error bars: {found['error_bars'] or 'none'}",
    ]
    if origin := found["origin"]:
        files = ", ".join(map(repr, origin["files"])) or "Atoms objects"
        options = ", ".join(f"{key}={value!r}" for key, value in origin["options"].items())
        lines += [f"origin: {origin['frames']} frames of {files}, checksum {origin['checksum']:.8}"]
        lines += [f"options: {options}"]
    else:
        lines += ["origin: not recorded"]
    shifts = [["element", "shift (eV)", ""]]
    for symbol, shift in found["shifts"].items():
        is_exact = symbol in found["isolated_atoms"]
        note = "the isolated atom's energy" if is_exact else "not known as an isolated atom's"
        shifts.append([symbol, f"{shift:.6f}", note])
    pairs = [["pair", "shortest in training (Å)", "repulsion below (Å)"]]
    for pair, distances in found["pairs"].items():
        pairs.append([pair, *("-" if x is None else f"{x:.2f}" for x in distances.values())])
    errors = error_table(found["errors"]) if found["errors"] else "errors: not recorded"
    return "\n\n".join(["\n".join(lines), table(shifts, "<><"), table(pairs), errors])
