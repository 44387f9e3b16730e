"""Test errors after labelling frames that `select` chose, and more frames chosen at random."""

import copy
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from benchmarks.error_bars.cases import CONFIG, fitted, frames_of, untrained
from mlip_muon import ErrorBars
from mlip_muon.data import Dataset
from mlip_muon.potential import Potential, forces_of
from mlip_muon.training import TrainConfig, evaluate

START, CHOSEN, STEPS = 40, 20, 300
RANDOM = 30, 60
COLUMNS = ["pool", "seed", "start", f"{CHOSEN} selected", *(f"{n} random" for n in RANDOM)]
COLUMNS += ["atoms, selected", f"atoms, {RANDOM[0]} random"]


def _task(name: str, folder: Path, seed: int) -> tuple[list[Atoms], list[Atoms], list[Atoms]]:
    """The first frames, the pool and the test frames."""
    frames, random = frames_of(folder, name), np.random.default_rng(seed)
    common = [frames["train"][k] for k in random.permutation(len(frames["train"]))]
    if name == "alloy":  # three quarters are solid solutions; surfaces and hot metals are rare
        return common[:START], common[START : START + 250], frames["test"]
    hot = ase.io.read(folder / name / "test_MD_600K.xyz", "3::6")  # none is a test frame here
    pool = common[START : START + 180] + [hot[k] for k in random.permutation(len(hot))[:20]]
    return common[:START], pool, frames["300 K"] + frames["600 K"]


def _after(model: Potential, frames: list[Atoms], seed: int) -> Potential:
    """About the same number of steps, however many frames."""
    config = TrainConfig(epochs=round(4 * STEPS / len(frames)), seed=seed)
    return fitted(copy.deepcopy(model), Dataset(frames, CONFIG.cutoff), config)


def rows(name: str, folder: Path) -> Iterator[list]:
    """Force RMSE in meV/Å."""
    for seed in range(3):
        first, pool, test = _task(name, folder, seed)
        start = _after(untrained("ours", Dataset(first, CONFIG.cutoff), seed), first, seed)
        bars = ErrorBars(start, forces_of(start), first, seed=seed)
        start.requires_grad_(False)
        order = np.random.default_rng(seed).permutation(len(pool))
        choices = [bars.select(pool, CHOSEN), *(order[:n] for n in RANDOM)]
        start.requires_grad_(True)
        models = [start, *(_after(start, first + [pool[k] for k in x], seed) for x in choices)]
        errors = [f"{1000 * evaluate(model, test)['forces_rmse']:.1f}" for model in models]
        yield [name, seed, *errors, *(sum(len(pool[k]) for k in x) for x in choices[:2])]
