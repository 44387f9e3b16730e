"""Runs of `nequip-train` and `mace_run_train` themselves, with only the optimizer replaced."""

import contextlib
import csv
import json
import logging
import math
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ase.io
import numpy as np
import torch
from ase import Atoms

from benchmarks.convergence import optimizers
from benchmarks.convergence.cases import Case, Job

TRAINING_FRAMES = 200  # few, so that a short run has epochs enough for a plateau


def nequip_groups(model: torch.nn.Module) -> Any:
    return lambda: model  # a function, which Hydra passes on untouched


class NequIPOptimizer:
    """NequIP wants a class."""

    def __new__(cls, params: Any, job: Any) -> Any:
        return optimizers.build(params(), *job)


def _milli(value: float) -> float | None:
    return round(1e3 * value, 3) if math.isfinite(value) else None


@contextlib.contextmanager
def command_folder(files: dict[str, list[Atoms]], *arguments: Any) -> Iterator[None]:
    """A temporary working folder with these files, for a command that takes these arguments."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open("output", "w") as output,
        contextlib.redirect_stdout(output),
        patch.object(sys, "argv", ["train", *map(str, arguments)]),
        patch.object(logging.root, "handlers", []),
    ):
        for name, frames in files.items():
            ase.io.write(f"{name}.xyz", frames)
        yield
    torch.set_default_dtype(torch.float32)


class _Command:
    """Each reports on its best epoch, and gives the validation error of every one."""

    def __init__(self, case: Case, folder: Path, device: torch.device) -> None:
        self.case, self.device = case, device
        frames, test = (ase.io.read(file, ":") for file in case.files(folder))
        frames = [frames[k] for k in np.random.default_rng(0).permutation(len(frames))]
        self.frames = {"train": frames[:TRAINING_FRAMES], "validation": frames[-50:]}
        self.frames["test"] = test[::3]
        self.epoch = TRAINING_FRAMES // case.batch_size  # steps

    def train(self, job: Job, marks: Collection[int] = ()) -> dict[str, Any]:
        start = time.perf_counter()
        curve, *errors = self._run(job)
        found = dict(zip(("validation", "test", "energy"), map(_milli, errors), strict=True))
        found["curve"] = {(k + 1) * self.epoch: _milli(x) for k, x in enumerate(curve)}
        return found | {"seconds": round(time.perf_counter() - start, 1)}

    def _run(self, job: Job) -> tuple[list[float], float, float, float]:
        """The force errors of the epochs; then on validation and test frames, and the energy's."""
        raise NotImplementedError


class NequIPTrain(_Command):
    def _run(self, job: Job) -> tuple[list[float], float, float, float]:
        from nequip.scripts.train import main
        from omegaconf import OmegaConf

        OmegaConf.clear_resolver("training_data_stats")  # each run registers its own

        overrides = {
            "hydra.run.dir": "out",
            "data.seed": job.seed,
            "data.train_dataloader.batch_size": self.case.batch_size,
            "trainer.max_epochs": job.steps // self.epoch,
            "trainer.accelerator": self.device.type,
            "training_module.model.seed": job.seed,
            "training_module.model.num_features": self.case.width,
            "training_module.optimizer.job": json.dumps(
                [job.optimizer, job.lr, job.momentum, job.clip]
            ),
        }
        words = [f"{key}={value}" for key, value in overrides.items()]
        with command_folder(self.frames, "-cp", Path(__file__).parent, "-cn", "nequip", *words):
            main()
            rows = list(csv.DictReader(Path("log/version_0/metrics.csv").read_text().splitlines()))

        def column(name: str) -> list[float]:
            return [float(row[name]) for row in rows if row[name]]

        *curve, best = column("val0_epoch/forces_rmse")
        (test,), (energy,) = (
            column(f"test0_epoch/{x}_rmse") for x in ("forces", "per_atom_energy")
        )
        return curve, best, test, energy


class MACETrain(_Command):
    """With the averaging of MACE's README, and its own clipping and plateau schedule."""

    def _run(self, job: Job) -> tuple[list[float], float, float, float]:
        from mace.calculators import MACECalculator
        from mace.cli import run_train

        from mlip_muon import mace as launcher

        width = self.case.width
        words = f"""--name run --train_file train.xyz --valid_file validation.xyz --E0s average
            --energy_key energy --forces_key forces --r_max 4.0 --max_ell 2 --correlation 2
            --hidden_irreps {width}x0e+{width}x1o --radial_MLP [32,32] --default_dtype float32
            --batch_size {self.case.batch_size} --valid_batch_size 50 --ema --ema_decay 0.99
            --max_num_epochs {job.steps // self.epoch} --eval_interval 1 --seed {job.seed}
            --device {self.device.type} --plot False""".split()
        # The launcher is how a user gets Auto at its default rate.
        is_launched = job.optimizer == "auto" and job.lr == 1
        with command_folder(self.frames, *words, *["--matrix_rule", "auto"] * is_launched):
            if is_launched:
                launcher.main()
            else:
                with (
                    patch.object(run_train, "get_params_options", lambda args, model: model),
                    patch.object(
                        run_train,
                        "get_optimizer",
                        lambda args, model: optimizers.build(
                            model, job.optimizer, job.lr, job.momentum, job.clip
                        ),
                    ),
                ):
                    run_train.main()
            (log,) = Path("results").glob("*.txt")
            rows = map(json.loads, log.read_text().splitlines())
            curve = [x["rmse_f"] for x in rows if x["mode"] == "eval" and x["epoch"] is not None]
            calculator = MACECalculator(
                "run.model", device=self.device.type, default_dtype="float32"
            )

        def errors(name: str) -> tuple[float, float]:
            forces, energies = [], []
            for atoms in self.frames[name]:
                forces.append(calculator.get_forces(atoms) - atoms.get_forces())
                energy = calculator.get_potential_energy(atoms) - atoms.get_potential_energy()
                energies.append(energy / len(atoms))
            return np.square(forces).mean() ** 0.5, np.square(energies).mean() ** 0.5

        return curve, errors("validation")[0], *errors("test")


COMMANDS = {"nequip-train": NequIPTrain, "mace_run_train": MACETrain}
