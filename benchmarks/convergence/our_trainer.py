"""Runs in our own trainer, which differ in the optimizer alone."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch

from benchmarks.convergence import optimizers
from benchmarks.convergence.cases import Case, Job
from benchmarks.convergence.networks import NETWORKS
from benchmarks.timing import seconds
from mlip_muon.data import Dataset, statistics
from mlip_muon.training import TrainConfig, setup
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer
from mlip_muon.training.metrics import as_metrics, error_sums, predictions
from mlip_muon.training.objective import Objective
from mlip_muon.training.schedule import rate_factor
from mlip_muon.training.split import split

EVERY = {"alloy": (8, 3)}  # of the training and of the test frames
SHIFT_FRAMES = 256  # on which the energy's shifts are refitted


def by_formula(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a tenth of the formulas, as the crystals' test file does."""
    reduced = dataset.composition // np.gcd.reduce(dataset.composition, 1, keepdims=True)
    formulas, which = np.unique(reduced, axis=0, return_inverse=True)
    chosen = np.random.default_rng(0).permutation(len(formulas))[: len(formulas) // 10]
    is_held = np.isin(which.ravel(), chosen)
    untrained = ~dataset.composition[~is_held].any(0)
    is_held &= ~dataset.composition[:, untrained].any(1)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


@cache
def _datasets(files: tuple[Path, ...], name: str) -> list[Dataset]:
    if name in EVERY:
        pairs = zip(files, EVERY[name], strict=True)
        return [Dataset(ase.io.read(file, f"::{n}"), 5.0) for file, n in pairs]
    return [Dataset(file, 5.0) for file in files]


class OurTrainer:
    """One case. Its training step is compiled once, for all optimizers."""

    def __init__(self, case: Case, folder: Path, device: torch.device) -> None:
        self.case, self.team = case, Team(device)
        self.frames, self.test = _datasets(tuple(case.files(folder)), case.data)
        is_mixed = case.data == "crystals"
        self.kept, self.held = (
            by_formula(self.frames) if is_mixed else split(self.frames, TrainConfig())
        )
        self.objective = Objective(self._network(0).fuse().to(device), compile=True)
        self.compile_seconds = seconds(self.stepper(Job("", "adamw", 0, 0)))

    def _network(self, seed: int) -> Any:
        cls, architecture = NETWORKS[self.case.network]
        torch.manual_seed(seed)
        return cls(
            replace(architecture, width=self.case.width), *statistics(self.frames, self.kept)
        )

    def _start(self, job: Job) -> Trainer:
        model = self.objective.model
        model.load_state_dict(self._network(job.seed).state_dict())
        optimizer = optimizers.build(model, job.optimizer, job.lr, job.momentum)
        return Trainer(self.objective, optimizer, self.frames, self.kept, TrainConfig(), self.team)

    def _batches(self, seed: int) -> Iterator[np.ndarray]:
        for epoch in count():
            order = np.random.default_rng([seed, epoch]).permutation(self.kept)
            yield from self.frames.partition(order, self.case.batch_size)

    def stepper(self, job: Job) -> Callable[[], None]:
        """Steps on the same batches for every job. A tiny rate keeps the shared model sound."""
        trainer, batches = self._start(job._replace(lr=1e-4)), self._batches(0)
        return lambda: trainer.step(next(batches))

    def train(self, job: Job, marks: Collection[int] = ()) -> dict[str, Any]:
        """The errors at the end, and the validation error after each step in `marks`."""
        trainer, curve, start = self._start(job), {}, time.perf_counter()

        def errors(frames: Dataset, indices: np.ndarray) -> list[float | None]:
            found = as_metrics(0, error_sums(predictions(trainer.averaged, frames, indices)))
            values = found["forces_rmse"], found["energy_per_atom_rmse"]
            return [round(1e3 * x, 3) if x and math.isfinite(x) else None for x in values]

        for step, batch in enumerate(islice(self._batches(job.seed), job.steps)):
            if self.case.schedule == "decay":
                factor = rate_factor((step + 0.5) / job.steps, trainer.config.warmup)
                for group, peak in zip(trainer.optimizer.param_groups, trainer.peaks, strict=True):
                    group["lr"] = peak * factor
            trainer.step(batch)
            trainer.position.step += 1
            if step + 1 in marks:
                curve[step + 1] = errors(self.frames, self.held)[0]
        elapsed = round(time.perf_counter() - start, 1)
        validation = errors(self.frames, self.held)[0]
        if validation is None:
            return {"validation": None, "test": None, "energy": None, "curve": curve}
        # With many elements, a part of the frames would not determine the shifts.
        every = 1 if self.case.data == "crystals" else -(-len(self.kept) // SHIFT_FRAMES)
        setup.refit_shifts(trainer.averaged, self.frames, self.kept[::every], self.team)
        test, energy = errors(self.test, np.arange(len(self.test)))
        found = {"validation": validation, "test": test, "energy": energy}
        return found | {"curve": curve, "seconds": elapsed}
