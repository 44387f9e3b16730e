"""The error bars that lie beside a saved potential."""

from os import PathLike
from pathlib import Path

from mlip_muon.errors import InputError
from mlip_muon.potential.forces import forces_of
from mlip_muon.potential.model import Potential
from mlip_muon.potential.storage import restored
from mlip_muon.sensitivity.error_bars import ErrorBars


def bars_path(model_path: str | PathLike[str]) -> Path:
    """model.safetensors -> model.bars.safetensors"""
    return Path(model_path).with_suffix(".bars.safetensors")


def network_of(model: Potential) -> Potential:
    """A frozen copy with no limits. Past them no weight matters, so the bars would shrink."""
    state = {k: x for k, x in model.state_dict().items() if not k.startswith("limits.")}
    network = restored(model.config, model.elements, state)
    return network.to(model.shifts.device).eval().requires_grad_(False)


def load_bars(path: str | PathLike[str], model: Potential, fuse: bool = False) -> ErrorBars:
    if not Path(path).is_file():
        raise InputError(
            f"the model has no error bars: {path} is missing. Copy it from the run, or make it "
            "with `mlip-muon train --resume` on the finished run."
        )
    network = network_of(model).fuse(fuse)
    return ErrorBars.load(path, network, forces_of(network))
