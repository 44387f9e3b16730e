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
from torch.optim.lr_scheduler import ReduceLROnPlateau

from benchmarks import substituted
from benchmarks.convergence import optimizers
from benchmarks.convergence.cases import Case, Job
from benchmarks.convergence.networks import NETWORKS
from benchmarks.timing import seconds
from mlip_muon.data import Dataset, statistics
from mlip_muon.data.statistics import is_isolated
from mlip_muon.training import TrainConfig, setup
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer
from mlip_muon.training.metrics import as_metrics, error_sums, predictions
from mlip_muon.training.objective import Objective
from mlip_muon.training.schedule import rate_factor

EVERY = {"alloy": (8, 3)}  # of the training and of the test frames
SHIFT_FRAMES = {"crystals": 2000, "substituted": 2000}  # to refit the energy's shifts; else 256
SWITCH, LATE_ENERGY_WEIGHT = 0.75, 20.0  # MACE's stage two, where energy gains on forces
PLATEAU = {"factor": 0.6, "patience": 5, "threshold": 0.02}  # looked at 100 times in a run


def at_random(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Hold out a tenth. The records rest on this split, so it does not follow `train`'s."""
    candidates = np.flatnonzero(~is_isolated(dataset))
    held = np.random.default_rng(0).permutation(candidates)[: max(round(0.1 * len(candidates)), 1)]
    return np.setdiff1d(np.arange(len(dataset)), held), np.sort(held)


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
def _datasets(
    name: str, files: tuple[Path, ...]
) -> tuple[Dataset, Dataset, np.ndarray, np.ndarray]:
    """The frames, the test frames, and which of the former train and which validate."""
    if name == "substituted":
        crystals = files[0].parents[1] / "crystals"
        held, test, kept = (substituted.files(crystals, split) for split in substituted.PARTS)
        frames, first = Dataset(held + kept, 5.0), len(held) * substituted.FRAMES
        return frames, Dataset(test, 5.0), np.arange(first, len(frames)), np.arange(first)
    pairs = zip(files, EVERY.get(name, (1, 1)), strict=True)
    frames, test = (Dataset(x if n == 1 else ase.io.read(x, f"::{n}"), 5.0) for x, n in pairs)
    return frames, test, *(by_formula if name == "crystals" else at_random)(frames)


def _milli(x: float | None) -> float | None:
    return round(1e3 * x, 3) if x and math.isfinite(x) else None


class OurTrainer:
    """One case. Its training step is compiled once, for all optimizers."""

    def __init__(self, case: Case, folder: Path, device: torch.device) -> None:
        self.case, self.team = case, Team(device)
        self.frames, self.test, self.kept, self.held = _datasets(
            case.data, tuple(case.files(folder))
        )
        self.statistics = statistics(self.frames, self.kept, robust=False)  # as in the records
        self.objective = Objective(self._network(0).fuse().to(device), compile=True)
        self.compile_seconds = seconds(self.stepper(Job("", "adamw", 0, 0)))

    def _network(self, seed: int) -> Any:
        cls, architecture = NETWORKS[self.case.network]
        torch.manual_seed(seed)
        return cls(replace(architecture, width=self.case.width), *self.statistics)

    def _start(self, job: Job) -> Trainer:
        model = self.objective.model
        model.load_state_dict(self._network(job.seed).state_dict())
        optimizer = optimizers.build(model, job.optimizer, job.lr, job.momentum, job.clip)
        return Trainer(
            self.objective, optimizer, self.frames, self.kept, TrainConfig(epochs=1), self.team
        )

    def _batches(self, seed: int) -> Iterator[np.ndarray]:
        for epoch in count():
            order = np.random.default_rng([seed, epoch]).permutation(self.kept)
            yield from self.frames.partition(order, self.case.batch_size)

    def stepper(self, job: Job) -> Callable[[], None]:
        """Steps on the same batches for every job. A tiny rate keeps the shared model sound."""
        trainer, batches = self._start(job._replace(lr=1)), self._batches(0)
        trainer.set_rate(1e-4)
        return lambda: trainer.step(next(batches))

    def train(self, job: Job, marks: Collection[int] = ()) -> dict[str, Any]:
        """The errors at the end, and the validation error after each step in `marks`."""
        trainer, curve, start = self._start(job), {}, time.process_time()
        is_on_plateaus = self.case.schedule == "plateau"
        plateaus = ReduceLROnPlateau(trainer.optimizer, **PLATEAU) if is_on_plateaus else None

        def errors(frames: Dataset, indices: np.ndarray) -> list[float | None]:
            found = as_metrics(0, error_sums(predictions(trainer.averaged, frames, indices)))
            names = f"forces_{self.case.error}", f"energy_per_atom_{self.case.error}", "forces_rmse"
            return [_milli(found[name]) for name in names]

        for step, batch in enumerate(islice(self._batches(job.seed), job.steps)):
            if self.case.schedule == "decay":
                factor = rate_factor((step + 0.5) / job.steps, trainer.config.warmup)
                for group, peak in zip(trainer.optimizer.param_groups, trainer.peaks, strict=True):
                    group["lr"] = peak * factor
            if self.case.switch and step == round(SWITCH * job.steps):
                trainer.config = replace(trainer.config, energy_weight=LATE_ENERGY_WEIGHT)
            trainer.step(batch)
            trainer.position.step += 1
            if plateaus and (step + 1) % -(-job.steps // 100) == 0:
                plateaus.step(errors(self.frames, self.held)[0] or math.inf)
            if step + 1 in marks:
                curve[step + 1] = errors(self.frames, self.held)[0]
        elapsed = round(time.process_time() - start, 1)
        validation = errors(self.frames, self.held)[0]
        if validation is None:
            return {"validation": None, "test": None, "energy": None, "curve": curve}
        every = -(-len(self.kept) // SHIFT_FRAMES.get(self.case.data, 256))
        setup.refit_shifts(
            trainer.averaged, self.frames, self.kept[::every], self.team, robust=False
        )
        test, energy, rmse = errors(self.test, np.arange(len(self.test)))
        found = {"validation": validation, "test": test, "energy": energy}
        if self.case.data == "substituted":
            found |= {"rare": self._rare_error(trainer.averaged), "rmse": rmse}
        return found | {"curve": curve, "seconds": elapsed}

    def _rare_error(self, model: Any) -> float | None:
        """The test force MAE of the quarter of the elements that the fewest frames have."""
        counts = self.frames.composition[self.kept].astype(bool).sum(0)
        elements = sorted(self.statistics.elements, key=counts.__getitem__)
        rare = torch.tensor(elements[: len(elements) // 4], device=self.team.device)
        errors = [
            (found.forces - labels.forces)[torch.isin(graph.numbers, rare)]
            for found, graph, labels in predictions(model, self.test, np.arange(len(self.test)))
        ]
        return _milli(torch.cat(errors).abs().mean().item())
