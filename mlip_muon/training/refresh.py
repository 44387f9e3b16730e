"""Today's limits and error bars for a stored model."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from ase.data import covalent_radii

from mlip_muon.data import Dataset, ReadConfig
from mlip_muon.data.dataset import check_elements
from mlip_muon.data.read import warn_of
from mlip_muon.data.sources import Sources
from mlip_muon.data.statistics import is_isolated, reference_energies
from mlip_muon.errors import InputError
from mlip_muon.potential import load_potential, save_potential
from mlip_muon.potential.bars import bars_path
from mlip_muon.potential.device import choose_device
from mlip_muon.potential.repulsion import usual_core
from mlip_muon.training.bars import NEEDS, calibrated_bars, can_calibrate, with_forces
from mlip_muon.training.setup import widened_limits


def refresh(
    path: str,
    data: Sources,
    validation: Sources,
    out: Path,
    config: ReadConfig,
    device: str = "auto",
) -> None:
    """Write the model to `out`, and its bars beside it. On the `data` it predicts as before."""
    if out.suffix != ".safetensors" or not out.parent.is_dir():
        raise InputError(f"{out} must end in .safetensors, and lie in a directory that exists.")
    for file in out, bars_path(out):
        if file.exists():
            raise InputError(f"{file} exists. Remove it, or name a new file.")
    model, place = load_potential(path), choose_device(device)
    doubt = partial(_refuse, config)
    dataset = Dataset(data, model.config.cutoff, config, None, model.dtype, doubt=doubt)
    count = len(dataset)
    dataset.extend(validation, model.elements)
    # `train` leaves out the elements that it meets as lone atoms alone.
    check_elements(
        np.flatnonzero(dataset.composition[~is_isolated(dataset)].any(0)), model.elements
    )
    frames = np.flatnonzero(~is_isolated(dataset))
    kept, held = (
        with_forces(dataset, x) for x in (frames[frames < count], frames[frames >= count])
    )
    if not can_calibrate(kept, held):
        raise InputError(f"no error bars can be made: {NEEDS} Give more.")
    _check_unseen(dataset, kept, held)

    had_core, model.limits = model.core is not None, None
    if model.radii is None:
        model.radii = torch.tensor(covalent_radii[list(model.elements)])
        model.core = usual_core(model.radii, model.config.cutoff)
    model.limits = widened_limits(model, dataset, frames)
    if not had_core:  # otherwise the network has learnt around it
        model.withdraw_core(model.limits)
    shifts = dict(zip(model.elements, model.shifts.tolist(), strict=True))
    exact = {
        z for z, x in reference_energies(dataset).items() if abs(shifts.get(z, np.inf) - x) < 1e-6
    }
    model.card["isolated"] = sorted({*model.card.get("isolated", []), *exact})

    calibrated_bars(model.to(place).fuse(), dataset, kept, held).save(bars_path(out))
    save_potential(model, out)


def _refuse(config: ReadConfig, kind: str, message: str) -> None:
    """The limits and the bars rest on positions and forces, so a doubt of those stops it."""
    if kind in ("energy", "stress", "isolated") or config.trust_labels:
        warn_of(kind, message)
    else:
        raise InputError(f"{message} To use the labels as they are, give --trust-labels.")


def _check_unseen(dataset: Dataset, kept: np.ndarray, held: np.ndarray) -> None:
    """Errors on frames that trained are too low, and so would the bars be."""
    sizes = dataset.records["forces_squared"]
    if np.isin(sizes[held], sizes[kept][sizes[kept] > 0]).mean() > 0.5:
        raise InputError(
            "most validation frames are also among the training frames. Give frames that the "
            "model was not trained on, such as a test file."
        )
