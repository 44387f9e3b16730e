"""Test errors after labelling frames that `select` chose, and more frames chosen at random."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms

from benchmarks.error_bars.cases import CONFIG, fitted, frames_of, untrained
from mlip_muon import ErrorBars
from mlip_muon.data import Dataset
from mlip_muon.potential import Potential, forces_of
from mlip_muon.training import TrainConfig, evaluate

START, POOL, CHOSEN, STEPS = 40, 250, 20, 300
RANDOM = 30, 60
COLUMNS = ["seed", "start", f"{CHOSEN} selected", *(f"{n} random" for n in RANDOM)]
COLUMNS += ["atoms, selected", f"atoms, {RANDOM[0]} random"]


def _after(model: Potential, frames: list[Atoms], seed: int) -> Potential:
    """About the same number of steps, however many frames."""
    config = TrainConfig(epochs=round(4 * STEPS / len(frames)), seed=seed)
    return fitted(copy.deepcopy(model), Dataset(frames, CONFIG.cutoff), config)


def rows(folder: Path) -> Iterator[list]:
    """Force RMSE in meV/Å. Solid solutions fill the pool; surfaces and hot metals are rare."""
    frames, test = (frames_of(folder, "alloy")[part] for part in ("train", "test"))
    for seed in range(3):
        mixed = [frames[k] for k in np.random.default_rng(seed).permutation(len(frames))]
        first, pool = mixed[:START], mixed[START : START + POOL]
        start = _after(untrained("ours", Dataset(first, CONFIG.cutoff), seed), first, seed)
        bars = ErrorBars(start, forces_of(start), first, seed=seed)
        start.requires_grad_(False)
        order = np.random.default_rng(seed).permutation(len(pool))
        choices = [bars.select(pool, CHOSEN), *(order[:n] for n in RANDOM)]
        start.requires_grad_(True)
        models = [start, *(_after(start, first + [pool[k] for k in x], seed) for x in choices)]
        errors = [f"{1000 * evaluate(model, test)['forces_rmse']:.1f}" for model in models]
        yield [seed, *errors, *(sum(len(pool[k]) for k in x) for x in choices[:2])]
