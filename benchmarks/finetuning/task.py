"""Fine-tune one model on one data set, one frame a step, under a cosine schedule."""

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.convergence.cases import FILES
from benchmarks.finetuning.models import MODELS

MOST_ATOMS = 64
HELD_ATOMS = 500  # about so many for validation, and twice as many for testing


class Frame(NamedTuple):
    graph: Any
    shares: np.ndarray  # [119]: of each element among its atoms
    energy: float  # eV/atom
    forces: Tensor  # [atoms, 3] in eV/Å


def _shuffled(path: Path) -> list[ase.Atoms]:
    frames = [x for x in ase.io.read(path, ":") if len(x) <= MOST_ATOMS]
    return [frames[k] for k in np.random.default_rng(0).permutation(len(frames))]


def _first(frames: list[ase.Atoms], atoms: int) -> list[ase.Atoms]:
    return frames[: np.searchsorted(np.cumsum([len(x) for x in frames]), atoms) + 1]


class Task:
    def __init__(self, model: str, data: str, folder: Path) -> None:
        self.network = MODELS[model]()
        self.start = copy.deepcopy(self.network.model.state_dict())
        names = FILES.get(data, ("train.xyz", "test.xyz"))
        pool, test = (_shuffled(folder / data / name) for name in names)
        held = _first(pool, HELD_ATOMS)
        self.pool = pool[len(held) :]
        self.validation, self.test = self._frames(held), self._frames(_first(test, 2 * HELD_ATOMS))
        self.old = self._frames(ase.io.read(folder / "crystals/relaxing.xyz", ":"))
        # The data's reference energies are not the model's.
        self.offsets = self._offsets(self.validation, self._errors(self.validation)[0])

    def _frames(self, frames: list[ase.Atoms]) -> list[Frame]:
        return [
            Frame(
                self.network.graph(x),
                np.bincount(x.numbers, minlength=119) / len(x),
                x.get_potential_energy() / len(x),
                torch.tensor(x.get_forces(), dtype=torch.float32),
            )
            for x in frames
        ]

    def _errors(self, frames: list[Frame]) -> tuple[np.ndarray, float]:
        """[frames] in eV/atom, and the force MAE in meV/Å."""
        self.network.model.eval()
        energies, forces = [], []
        for frame in frames:
            energy, found = self.network.predict(frame.graph)
            energies.append(energy.item() - frame.energy)
            forces.append(found.detach() - frame.forces)
        return np.array(energies), round(1e3 * torch.cat(forces).abs().mean().item(), 2)

    def _offsets(self, frames: list[Frame], errors: np.ndarray) -> np.ndarray:
        return np.linalg.lstsq(np.array([x.shares for x in frames]), errors)[0]

    def train(
        self, make: Callable[[nn.Module], Any], frames: int, steps: int, seed: int
    ) -> dict[str, float]:
        """The validation error. The model stays as it ends, for `tested`."""
        model, start = self.network.model, time.perf_counter()
        model.load_state_dict(self.start)
        model.train()
        optimizer, chosen = make(model), self._frames(self.pool[:frames])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        rng = np.random.default_rng(seed)
        order = [k for _ in range(math.ceil(steps / frames)) for k in rng.permutation(frames)]
        for frame in (chosen[k] for k in order[:steps]):
            target = torch.tensor(frame.energy + frame.shares @ self.offsets).float()
            pairs = zip(self.network.predict(frame.graph), (target, frame.forces), strict=True)
            optimizer.zero_grad()
            sum(nn.functional.huber_loss(*x, delta=self.network.huber) for x in pairs).backward()
            optimizer.step()
            scheduler.step()
        seconds = round(time.perf_counter() - start, 1)
        return {"validation": self._errors(self.validation)[1], "seconds": seconds}

    def untouched(self) -> dict[str, float]:
        self.network.model.load_state_dict(self.start)
        return {"old": self._errors(self.old)[1]}

    def tested(self) -> dict[str, float]:
        """MAEs in meV/Å and meV/atom. The energies' offsets are refitted for every optimizer."""
        energies, forces = self._errors(self.test)
        energies -= np.array([x.shares for x in self.test]) @ self._offsets(self.test, energies)
        energy = round(1e3 * np.abs(energies).mean(), 2)
        return {"forces": forces, "energy": energy, "old": self._errors(self.old)[1]}
