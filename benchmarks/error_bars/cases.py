"""Small networks, trained once and kept in a folder."""

import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms

from mlip_muon import Auto
from mlip_muon.data import Dataset, statistics
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.training import TrainConfig, setup
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer
from mlip_muon.training.objective import Objective

CONFIG = ModelConfig(cutoff=4.0, layers=2, l_max=2, width=16)
CPU = Team(torch.device("cpu"))


class Data(NamedTuple):
    train: str
    counts: tuple[int, int, int]  # frames that train, calibrate, and chose the method's constants
    tests: dict[str, tuple[str, int]]  # the file, and every how many frames
    epochs: int
    batch_size: int


ACAC_TESTS = {"300 K": ("test_MD_300K.xyz", 6), "600 K": ("test_MD_600K.xyz", 6)}
DATA = {
    "acac": Data("train_300K.xyz", (250, 50, 80), ACAC_TESTS, 10, 4),
    "alloy": Data("train.xyz", (500, 60, 80), {"test": ("test.xyz", 5)}, 3, 4),
    "si": Data("train.xyz", (170, 22, 22), {"test": ("test.xyz", 1)}, 3, 2),
}


@cache
def frames_of(folder: Path, name: str) -> dict[str, list[Atoms]]:
    data = DATA[name]
    frames = ase.io.read(folder / name / data.train, ":")
    parts = np.split(np.random.default_rng(0).permutation(len(frames)), np.cumsum(data.counts))
    found = {
        key: [frames[k] for k in part]
        for key, part in zip(("train", "validation", "spare", "rest"), parts, strict=True)
    }
    for key, (file, every) in data.tests.items():
        found[key] = ase.io.read(folder / name / file, f"::{every}")
    return found


def untrained(network: str, dataset: Dataset, seed: int) -> Potential:
    torch.manual_seed(seed)
    if network == "ours":
        return Potential(CONFIG, *statistics(dataset)).fuse()
    from benchmarks.convergence.networks import NequIP

    return NequIP(ModelConfig(cutoff=4.0, layers=2, l_max=1, width=16), *statistics(dataset))


def fitted(model: Potential, dataset: Dataset, config: TrainConfig) -> Potential:
    indices = np.arange(len(dataset))
    trainer = Trainer(Objective(model), Auto(model), dataset, indices, config, CPU)
    for _ in range(config.epochs):
        for _ in trainer.epoch():
            pass
        trainer.close_epoch()
    setup.refit_shifts(trainer.averaged, dataset, indices, CPU)
    return trainer.averaged.requires_grad_(True)


@cache
def _dataset(folder: Path, name: str) -> Dataset:
    return Dataset(frames_of(folder, name)["train"], CONFIG.cutoff)


def trained(network: str, name: str, seed: int, folder: Path, kept: Path) -> Potential:
    dataset, data = _dataset(folder, name), DATA[name]
    model, path = untrained(network, dataset, seed), kept / f"{network}-{name}-{seed}.pt"
    if not path.exists():
        start = time.process_time()
        config = TrainConfig(epochs=data.epochs, batch_size=data.batch_size, seed=seed)
        state = fitted(model, dataset, config).state_dict()
        kept.mkdir(exist_ok=True)
        torch.save(state, path)
        print(f"trained {path.name} in {time.process_time() - start:.0f} s", flush=True)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()


def step_seconds(network: str, name: str, folder: Path) -> float:
    """The process time of an eager training step of four frames, the pipeline's default."""
    dataset = _dataset(folder, name)
    model = untrained(network, dataset, 0)
    trainer = Trainer(
        Objective(model), Auto(model), dataset, np.arange(120), TrainConfig(epochs=1), CPU
    )
    times = [time.process_time() for _ in trainer.epoch()]
    return (times[-1] - times[-21]) / 20
