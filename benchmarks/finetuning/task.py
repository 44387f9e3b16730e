"""Fine-tune one model on one data set, on energies and forces, under a cosine schedule."""

import copy
import re
import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.convergence.cases import FILES
from benchmarks.finetuning.cases import Case
from benchmarks.finetuning.models import MODELS
from mlip_muon import Auto, remember

MOST_ATOMS = 64
HELD_ATOMS = 300  # about so many for validation and for the offsets, and twice as many for testing
OURS = ("auto", "keep")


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


def _epochs(frames: list[Frame], rng: np.random.Generator) -> Iterator[Frame]:
    while True:
        yield from (frames[k] for k in rng.permutation(len(frames)))


def _forces(frames: list[Frame]) -> Tensor:
    return torch.cat([x.forces for x in frames])


def _mae(errors: Any) -> float:
    return round(1e3 * float(abs(errors).mean()), 2)


class Task:
    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self.network = case, MODELS[case.model]()
        model = self.network.model
        if case.has_fresh_head:
            generator = torch.Generator().manual_seed(1)
            for p in self.network.head.parameters():
                nn.init.normal_(p, generator=generator)  # as e3nn draws it
        self.start = copy.deepcopy(model.state_dict())
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        names = FILES.get(case.data, ("train.xyz", "test.xyz"))
        pool, test = (_shuffled(folder / case.data / name) for name in names)
        held = _first(pool, HELD_ATOMS)
        chosen = pool[len(held) :][: case.frames]
        self.training, self.validation = self._frames(chosen), self._frames(held)
        self.test = self._frames(_first(test, 2 * HELD_ATOMS))
        self.for_offsets = self.training[: len(_first(chosen, HELD_ATOMS))]
        # The half that is replayed is also the one on which `remember`'s method was chosen.
        old = self._frames(ase.io.read(folder / "crystals/relaxing.xyz", ":"))
        self.replayed, self.old = old[::2], old[1::2]
        self.first_answers = self._predicted(self.old)[1]
        self.offsets = self._offsets()  # the data's reference energies are not the model's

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

    def _predicted(self, frames: list[Frame]) -> tuple[np.ndarray, Tensor]:
        """[frames] errors in eV/atom, and [atoms, 3] forces in eV/Å."""
        self.network.model.eval()
        energies, forces = [], []
        for start in range(0, len(frames), 4):
            found = self.network.predict([x.graph for x in frames[start : start + 4]])
            energies += found[0].tolist()
            forces.append(found[1].detach())
        return np.array(energies) - [x.energy for x in frames], torch.cat(forces)

    def _offsets(self) -> np.ndarray:
        """[119] in eV, from training frames."""
        shares = np.array([x.shares for x in self.for_offsets])
        return np.linalg.lstsq(shares, self._predicted(self.for_offsets)[0])[0]

    @cached_property
    def memory(self) -> tuple[Any, float]:
        """And the seconds that it took."""
        network, start = self.network, time.process_time()
        keep = remember(network.model, lambda x: network.predict([network.graph(x)])[1])
        return keep, time.process_time() - start

    def _loss(self, new: list[Frame], old: list[Frame]) -> Tensor:
        """Old frames share the batch. Their forces alone count, as in the old error."""
        energies, forces = self.network.predict([x.graph for x in new + old])
        wanted = torch.tensor([x.energy + x.shares @ self.offsets for x in new]).float()
        atoms = sum(len(x.forces) for x in new)
        pairs = [(energies[: len(new)], wanted), (forces[:atoms], _forces(new))]
        pairs += [(forces[atoms:], _forces(old))] if old else []
        return sum(nn.functional.huber_loss(*x, delta=self.network.huber) for x in pairs)

    def _optimizer(self, method: str, lr: float, keep: Any) -> torch.optim.Optimizer:
        model = self.network.model
        if method not in OURS:
            return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
        return Auto(model, lr, keep=keep)

    def run(self, method: str, lr: float, steps: int, seed: int) -> dict[str, float]:
        """MAEs in meV/Å and meV/atom, and the CPU time of the training and of `remember`."""
        model, size = self.network.model.train(), self.case.batch_size
        model.load_state_dict(self.start)
        for name, p in self.trainable.items():
            p.requires_grad_(method != "frozen" or bool(re.search(self.network.last_layers, name)))
        keep, seconds = self.memory if method == "keep" else (None, 0.0)
        start = time.process_time()
        optimizer = self._optimizer(method, lr, keep)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        new, old = (_epochs(x, np.random.default_rng(seed)) for x in (self.training, self.replayed))
        for _ in range(steps):
            replayed = list(islice(old, size if method == "replay" else 0))
            optimizer.zero_grad()
            self._loss(list(islice(new, size)), replayed).backward()
            optimizer.step()
            scheduler.step()
        seconds += time.process_time() - start
        return {"seconds": round(seconds, 1)} | self._errors()

    def _errors(self) -> dict[str, float]:
        (energies, forces), old = self._predicted(self.test), self._predicted(self.old)[1]
        before = _mae(self.first_answers - _forces(self.old))
        return {
            "validation": _mae(self._predicted(self.validation)[1] - _forces(self.validation)),
            "forces": _mae(forces - _forces(self.test)),
            "energy": _mae(energies - np.array([x.shares for x in self.test]) @ self._offsets()),
            "old": _mae(old - _forces(self.old)),
            "before": before,
            "drift": _mae(old - self.first_answers),
        }
