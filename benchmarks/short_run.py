"""A short run of `nequip-train` on generated Cu₃Au, with Auto and with fused AdamW.

It shows that a device trains, and what a step costs there. AdamW's rate is not tuned.
"""

import argparse
import contextlib
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ase.io
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from nequip.scripts import train
from omegaconf import OmegaConf

from benchmarks.timing import print_row, set_up
from scripts import make_demo_data

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/nequip.yaml"
ADAMW = {"_target_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0.0, "fused": True}


class Record(Callback):
    """The validation error before training and after each epoch, and the seconds of each step."""

    def __init__(self) -> None:
        self.errors: list[float] = []
        self.seconds: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = _now()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(_now() - self._start)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        self.errors.append(trainer.callback_metrics["val0_epoch/forces_rmse"].item())


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def run(name: str, options: argparse.Namespace) -> Record:
    config = yaml.safe_load(EXAMPLE.read_text()) | {"elements": ["Cu", "Au"]}
    config["run"] = ["val", "train"]
    config["data"]["train_dataloader"]["batch_size"] = 4
    config["trainer"] |= {"max_epochs": options.epochs, "accelerator": options.device.type}
    config["trainer"] |= {"devices": 1, "callbacks": [{"_target_": f"{__name__}.Record"}]}
    for part in "checkpointing", "progress_bar", "model_summary":
        config["trainer"][f"enable_{part}"] = False
    module = config["training_module"]
    module["model"] |= {"num_layers": options.layers, "num_features": options.width}
    module["lr_scheduler"]["scheduler"]["T_max"] = options.epochs
    module["optimizer"] = ADAMW if name == "adamw" else module["optimizer"]
    Path("config.yaml").write_text(yaml.safe_dump(config))
    OmegaConf.clear_resolver("training_data_stats")  # each run registers its own
    record, words = Record(), ["train", "-cp", str(Path.cwd()), f"hydra.run.dir={name}"]
    with (
        patch(f"{__name__}.Record", lambda: record),
        patch.object(sys, "argv", words),
        patch.object(logging.root, "handlers", []),
        contextlib.redirect_stdout(sys.stderr),
    ):
        train.main()
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=32)
    options = set_up(parser)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        ase.io.write("frames.xyz", list(make_demo_data.frames(options.frames)))
        records = {name: run(name, options) for name in ("auto", "adamw")}
    print_row("optimizer", "steps", "ms a step", "force RMSE before, meV/Å", "after")
    for name, x in records.items():
        figures = statistics.median(x.seconds), x.errors[0], x.errors[-1]
        print_row(name, len(x.seconds), *(f"{1e3 * figure:.1f}" for figure in figures))
    before, *_, after = records["auto"].errors
    if not after < 0.5 * before:
        sys.exit("Auto has not halved the error.")


if __name__ == "__main__":
    main()
