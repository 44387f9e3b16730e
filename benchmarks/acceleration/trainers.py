"""Aspirin in `mace_run_train` and in `nequip-train`, each with its own loss, EMA and schedule."""

import csv
import json
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from ase import Atoms

from benchmarks.convergence.their_trainers import command_folder
from benchmarks.data_sets import rmd17
from mlip_muon import accelerate

BATCH, VALIDATION = 5, 50
_CLOCK: list[float] = []  # the process's CPU seconds at the start of each epoch, and at the end


class Job(NamedTuple):
    trainer: str  # mace or nequip
    optimizer: str  # adam, which is the trainer's own; soap; or auto
    lr: float
    epochs: int
    frames: int = 950
    accelerated: bool = True


def aspirin(data: Path, job: Job) -> dict[str, list[Atoms]]:
    read = partial(rmd17, data, "aspirin")
    frames, share = read("train"), job.frames / Job._field_defaults["frames"]
    return {
        "train": frames[: job.frames],
        "validation": frames[-round(VALIDATION * share) :],
        "test": read("test")[: round(1000 * share)],
    }


def train(job: Job, data: Path) -> dict[str, Any]:
    """MAEs in meV/Å and meV: of each epoch on validation frames, and of the best on test frames."""
    _CLOCK.clear()
    curve, test = {"mace": _mace, "nequip": _nequip}[job.trainer](job, aspirin(data, job))
    forces, energies = np.round(1e3 * np.array([*curve, test]), 2).T.tolist()
    seconds = np.round(np.array(_CLOCK[1:]) - _CLOCK[0], 1).tolist()
    found = {"test": forces.pop(), "test energy": energies.pop()}
    return found | {"seconds": seconds, "forces": forces, "energies": energies}


def _mace(job: Job, frames: dict[str, list[Atoms]]) -> tuple[list[Any], Any]:
    """Its default network and loss, with the averaging of its README."""
    import importlib

    from mace.calculators import MACECalculator
    from mace.cli import run_train

    from mlip_muon import mace as launcher

    loop = importlib.import_module("mace.tools.train")
    words = f"""--name run --train_file train.xyz --valid_file validation.xyz --E0s average
        --energy_key energy --forces_key forces --r_max 5.0 --hidden_irreps 128x0e+128x1o
        --default_dtype float32 --batch_size {BATCH} --valid_batch_size {VALIDATION} --ema
        --ema_decay 0.99 --max_num_epochs {job.epochs} --eval_interval 1 --seed 0 --device cpu
        --plot False""".split()
    words += ["--lr", job.lr] * (job.optimizer != "auto")
    words += ["--matrix_rule", job.optimizer] * (job.optimizer != "adam")
    epoch, whole = loop.train_one_epoch, run_train.tools.train

    def timed_epoch(**keywords: Any) -> None:
        _CLOCK.append(time.process_time())
        epoch(**keywords)

    def timed(**keywords: Any) -> None:
        if job.accelerated:
            accelerate(keywords["model"], quiet=True)
        whole(**keywords)
        _CLOCK.append(time.process_time())

    with (
        command_folder(frames, *words),
        patch.object(loop, "train_one_epoch", timed_epoch),
        patch.object(run_train.tools, "train", timed),
    ):
        (run_train if job.optimizer == "adam" else launcher).main()
        (log,) = Path("results").glob("*.txt")
        rows = [*map(json.loads, log.read_text().splitlines())]
        calculator = accelerate(MACECalculator("run.model", default_dtype="float32"), quiet=True)
        errors = [
            (
                abs(calculator.get_forces(x) - x.get_forces()).mean(),
                abs(calculator.get_potential_energy(x) - x.get_potential_energy()),
            )
            for x in frames["test"]
        ]
    epochs = [x for x in rows if x["mode"] == "eval" and x["epoch"] is not None]
    return [(x["mae_f"], x["mae_e"]) for x in epochs], np.mean(errors, 0)


def _nequip(job: Job, frames: dict[str, list[Atoms]]) -> tuple[list[Any], Any]:
    """The preset M, with the loss, averaging and schedule of its tutorial."""
    from lightning.pytorch.callbacks import LambdaCallback
    from nequip.scripts.train import main
    from omegaconf import OmegaConf

    OmegaConf.clear_resolver("training_data_stats")  # each run registers its own
    config = OmegaConf.load(Path(__file__).parents[1] / "convergence/nequip.yaml")
    module = config.training_module
    for key in "num_layers", "l_max", "parity", "num_features", "radial_mlp_width":
        del module.model[key]
    module.model.update(_target_="nequip.model.PresetNequIPGNNModel", preset="M", seed=0)
    groups = {"param_groups": {"_target_": "mlip_muon.param_groups"}}
    module.optimizer = {
        "adam": {"_target_": "torch.optim.Adam", "lr": job.lr},
        "soap": {"_target_": "mlip_muon.SOAP", "lr": job.lr, **groups},
        "auto": {"_target_": "mlip_muon.Auto", **groups},
    }[job.optimizer]
    config.cutoff, config.data.train_dataloader.batch_size = 5.0, BATCH
    config.trainer.update(max_epochs=job.epochs, accelerator="cpu")
    names = ["lightning.pytorch.callbacks.LambdaCallback"]
    names += ["mlip_muon.nequip.Accelerate"] * job.accelerated
    config.trainer.callbacks.extend([{"_target_": x} for x in names])

    def tick(*_: Any) -> None:
        _CLOCK.append(time.process_time())

    with (
        command_folder(frames, "-cn", "run", "--config-dir", ".", "hydra.run.dir=out"),
        patch.multiple(LambdaCallback, on_train_epoch_start=tick, on_train_end=tick),
    ):
        OmegaConf.save(config, "run.yaml")
        main()
        rows = list(csv.DictReader(Path("log/version_0/metrics.csv").read_text().splitlines()))

    def errors(split: str) -> list[list[float]]:
        keys = [f"{split}0_epoch/{x}_mae" for x in ("forces", "total_energy")]
        return [[float(row[key]) for key in keys] for row in rows if row[keys[0]]]

    return errors("val")[: job.epochs], errors("test")[0]
