"""The user's labelled frames, and the teacher's fine-tuning on them."""

import time
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from tqdm import tqdm

from mlip_muon.check.evaluation import evaluate
from mlip_muon.data import Dataset, ReadConfig
from mlip_muon.data.consistency import check_consistency
from mlip_muon.data.labels import KINDS
from mlip_muon.data.sources import Sources
from mlip_muon.data.statistics import is_isolated
from mlip_muon.distillation.config import DistillConfig
from mlip_muon.distillation.teacher import Teacher, boxed
from mlip_muon.errors import InputError
from mlip_muon.optim import Auto
from mlip_muon.potential import ModelConfig
from mlip_muon.sensitivity.choosing import sample
from mlip_muon.sensitivity.memory import remember
from mlip_muon.trainers.offsets import energy_offsets
from mlip_muon.training import TrainConfig, split
from mlip_muon.training.config import USUAL
from mlip_muon.training.loss import SOFTNESS
from mlip_muon.training.prepare import refuse
from mlip_muon.training.schedule import rate_factor

HELD_SHARE, MOST_HELD, OFFSET_FRAMES = 0.2, 30, 60
EPOCHS = 30  # More would overfit a few frames, and many frames run out of time first.


class Reference(NamedTuple):
    kept: list[Atoms]
    held: list[Atoms]  # Neither the teacher nor the student trains on these.
    checksum: str


def read_reference(data: Sources, config: DistillConfig) -> Reference:
    """With all the checks of `train`."""
    reading = {field.name: getattr(config, field.name) for field in fields(ReadConfig)}
    doubt = partial(refuse, TrainConfig(**reading))
    dataset = Dataset(data, ModelConfig.cutoff, config, None, torch.float64, doubt=doubt)
    if not config.trust_labels:
        check_consistency(dataset, doubt)
    usable = np.flatnonzero((dataset.weights[:, :2] > 0).all(1) & ~is_isolated(dataset))
    if len(usable) < 2:
        raise InputError(
            f"{len(usable)} frames of the data have both an energy and forces. Give at least 2."
        )
    share = min(HELD_SHARE, MOST_HELD / len(usable))
    parts = split.split(dataset, config.training(validation_fraction=share), usable)
    kept, held = ([_labelled(dataset, k) for k in part] for part in parts)
    return Reference(kept, held, dataset.fingerprint)


def _labelled(dataset: Dataset, index: int) -> Atoms:
    atoms, row = dataset.structure(index), dataset.records[index]
    values = row["energy"], dataset.forces(index), row["stress"]
    labels = zip(KINDS, values, dataset.weights[index], strict=True)
    atoms.calc = SinglePointCalculator(atoms, **{kind: x for kind, x, weight in labels if weight})
    return atoms


def errors(calculator: BaseCalculator, frames: Sequence[Atoms]) -> dict[str, float]:
    """RMSEs in eV/atom and eV/Å, and the RMS of the frames' own forces."""
    energies, forces = [], []
    for frame in frames:
        energy, found, _ = evaluate(frame.copy(), calculator)
        energies.append((energy - frame.get_potential_energy()) / len(frame))
        forces.append(found - frame.get_forces())
    own = np.concatenate([frame.get_forces() for frame in frames])
    named = {"energy": np.array(energies), "forces": np.concatenate(forces), "own": own}
    return {name: float(np.sqrt(np.square(x).mean())) for name, x in named.items()}


def fit_offsets(teacher: Teacher, frames: Sequence[Atoms]) -> None:
    frames = [frames[k] for k in sample(frames, OFFSET_FRAMES, 0)[0]]
    teacher.offsets += energy_offsets(frames, [evaluate(x.copy(), teacher)[0] for x in frames])
    teacher.reset()


def fine_tune(teacher: Teacher, frames: Sequence[Atoms], seconds: float, seed: int) -> None:
    """One frame at a time, with `train`'s loss and schedule. Fit the offsets before and after."""
    _, network, predictor = teacher.model
    if network is None or predictor is None:
        return
    frozen = not any(p.requires_grad for p in network.parameters())  # as calculators leave them
    if frozen:
        network.requires_grad_(True)
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(frames)) for _ in range(EPOCHS)])
    with teacher.running():
        predict, elements = predictor(network), {int(z) for x in frames for z in x.numbers}
        # The student needs the teacher far from these few frames, where free steps would spoil it.
        keep = remember(network, lambda x: predict(boxed(x))[1], elements=sorted(elements))
        optimizer, start = Auto(network, pretrained=True, keep=keep), time.monotonic()
        for step, index in enumerate(tqdm(order, "fine-tuning", leave=False, disable=None)):
            progress = max((step + 0.5) / len(order), (time.monotonic() - start) / seconds)
            if progress >= 1:
                break
            for group in optimizer.param_groups:
                group["lr"] = rate_factor(progress, TrainConfig.warmup)
            atoms = frames[index]
            energy, forces = predict(boxed(atoms))
            target = atoms.get_potential_energy() - teacher.offsets[atoms.numbers].sum()
            squares = (forces - forces.new_tensor(atoms.get_forces())).square().sum(1)
            loss = (((energy.sum() - target) / len(atoms)) ** 2 + SOFTNESS[0] ** 2).sqrt()
            loss = USUAL["energy_weight"] * loss + (squares + SOFTNESS[1] ** 2).sqrt().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if frozen:
        network.requires_grad_(False)
    teacher.reset()
