"""The error bars that lie beside a saved potential."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from ase import Atoms

from mlip_muon.errors import InputError
from mlip_muon.optim._torch import full_precision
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
    return network.to(model.shifts.device).eval().requires_grad_(False).fuse()


class PotentialBars(ErrorBars):
    """Those of `network_of(potential)`, and the whole of what the repulsion changes.

    The repulsion is safe and not accurate, so its force counts as error.
    """

    potential: Potential

    def _added(self, atoms: Atoms, forces: np.ndarray) -> np.ndarray:
        with torch.no_grad(), full_precision(self.potential.shifts.device):
            found = forces_of(self.potential)(atoms).cpu().double().numpy()
        return np.linalg.norm(found - forces, axis=1)


def new_bars(model: Potential, frames: Sequence[Atoms], probes: int, seed: int) -> ErrorBars:
    network = network_of(model)
    network.radii = network.core = None
    bars = PotentialBars(network, forces_of(network), frames, probes=probes, seed=seed)
    bars.potential = model
    return bars


def load_bars(path: str | PathLike[str], model: Potential) -> ErrorBars:
    if not Path(path).is_file():
        raise InputError(
            f"the model has no error bars: {path} is missing. Copy it from the run, or make it "
            "with `mlip-muon refresh`."
        )
    network = network_of(model)
    bars = PotentialBars.load(path, network, forces_of(network))
    bars.potential = model
    if bars._surroundings is not None:  # format 1 was made with the core
        network.radii = network.core = None
    return bars
