"""A training run, from files to a saved model."""

import copy
import logging
import math
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from mlip_muon.data.sources import Sources
from mlip_muon.errors import InputError
from mlip_muon.potential import Potential, save_potential
from mlip_muon.potential.limits import Limits
from mlip_muon.sensitivity.memory import Memory
from mlip_muon.training import setup
from mlip_muon.training.bars import make_bars
from mlip_muon.training.card import card, file_names
from mlip_muon.training.checkpoint import (
    identity,
    save_checkpoint,
)
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.directory import RunDirectory
from mlip_muon.training.distributed import joined
from mlip_muon.training.extension import Earlier, from_its_model
from mlip_muon.training.loop import Trainer
from mlip_muon.training.metrics import Metrics, error_table, predictions
from mlip_muon.training.misfits import frame_errors, misfits
from mlip_muon.training.plots import plot_curve, plot_parity
from mlip_muon.training.prepare import prepare
from mlip_muon.training.schedule import is_saved
from mlip_muon.training.signals import Stopped, deferred_signals
from mlip_muon.training.tracking import Tracker, tracking

SAVE_SECONDS = 600  # between checkpoints inside a long epoch
LOWEST_MULTIPLIER = 0.05  # less looks like a rate of Adam's, which Auto refuses
LOGGED_EPOCHS = 25  # lines of a run's progress, where there is no terminal for a bar
DIVERGED = 100  # times the untrained model's validation loss

logger = logging.getLogger("mlip_muon")


def train(
    data: Sources,
    out: str | PathLike[str],
    config: TrainConfig | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    extend: bool = False,
    started: float | None = None,
) -> Potential:
    """Train on files or `Atoms`, write the run into `out`, and return the best model.

    `resume` continues from the checkpoint in `out`, or starts the run if it has not yet saved one.
    `extend` goes on from the finished run in `out`, on its frames and any new ones.
    The minutes count from the call, or from `started` on the clock of `time.monotonic`.
    """
    started = time.monotonic() if started is None else started
    config, directory = config or TrainConfig(), RunDirectory(Path(out))
    if extend and (resume or overwrite):
        raise InputError(
            "--extend cannot go with --resume or --overwrite. To continue an extended run that "
            "was stopped, give --resume alone."
        )
    with joined(config.device) as team, ExitStack() as stack:
        stack.callback(directory.release)
        checkpoint = earlier = None
        if extend:
            earlier = team.from_leader(lambda: Earlier.of(directory.finished(), directory.path))
            config = from_its_model(config, directory.model)
        else:
            checkpoint = team.from_leader(lambda: directory.inspect(resume, overwrite))
        run = Run(*prepare(data, config, checkpoint, team, started, earlier), directory)
        run.files = file_names(data)
        run.asked = {"minutes": config.minutes, "size": config.size, "extend": extend}
        if extend:  # its model is about to be replaced
            init = str(team.from_leader(directory.archive))
            run.trainer.config = replace(run.trainer.config, init=init)
        if checkpoint:
            run.restore(checkpoint)
        else:
            team.from_leader(lambda: directory.start(run.trainer.config, resume, overwrite))
        with tracking(run.trainer, directory.path) as tracker, deferred_signals() as received:
            run.fit(received, tracker)
        return run.finish()


class Run:
    """The epochs of a trainer, with validation, the best model and the files."""

    def __init__(
        self, trainer: Trainer, held: np.ndarray, limits: Limits | None, directory: RunDirectory
    ) -> None:
        self.trainer, self.held, self.directory, self.team = trainer, held, directory, trainer.team
        self.best = copy.deepcopy(trainer.averaged)
        self.keep: Memory | None = getattr(trainer.optimizer, "keep", None)
        self.limits, self.files = limits, list[str]()
        self.asked: dict[str, Any] = {}  # what the trainer's options were chosen for
        self.history: list[dict[str, Any]] = []
        self.first_loss, self.best_loss = math.nan, math.inf
        self._started = self._saved = time.monotonic()

    def fit(self, received: list[int], tracker: Tracker) -> None:
        trainer, team, epochs = self.trainer, self.team, self.trainer.epochs
        if trainer.position.step == 0:
            first = trainer.validate(self.held)
            self.first_loss = first["loss"]
            if trainer.config.init and math.isfinite(first["loss"]):  # an epoch must beat it
                self.best_loss = first["loss"]
            if trainer.config.init and team.leads:
                logger.info(
                    "The starting model, on validation frames:\n%s", error_table({"": first})
                )
        layout = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
        done = trainer.position.epoch
        quiet = None if team.leads else True  # None: only on a terminal
        with tqdm(
            total=epochs, initial=done, bar_format=layout, mininterval=1, disable=quiet
        ) as bar:
            while trainer.position.epoch < epochs:
                for progress in trainer.epoch():
                    tracker.after_step()
                    bar.update(min(progress * epochs, epochs - 1e-9) - bar.n)
                    if team.anyone(bool(received) or time.monotonic() - self._saved > SAVE_SECONDS):
                        self._save_and_obey(received)
                self._close_epoch()
                tracker.after_epoch(self.history[-1])
                state, done = f"validation loss {self.history[-1]['val_loss']:.4g}", done + 1
                bar.set_postfix_str(state, refresh=False)
                if bar.disable and team.leads and done % math.ceil(epochs / LOGGED_EPOCHS) == 0:
                    logger.info("Epoch %d of %d: %s.", done, math.ceil(epochs), state)

    def _save_and_obey(self, received: list[int]) -> None:
        self.save()
        if self.team.anyone(bool(received)):
            logger.warning("Stopped and saved. Continue with --resume.")
            raise Stopped(128 + (received[0] if received else signal.SIGTERM))

    def _close_epoch(self) -> None:
        row = self.trainer.close_epoch()
        metrics = self.trainer.validate(self.held)
        row |= {f"val_{key}": value for key, value in metrics.items() if key != "frames"}
        # A fine-tuned model may start so well that any change looks large.
        limit = DIVERGED * max(self.first_loss, 0.01 * sum(self.trainer.config.loss_weights))
        if not (metrics["loss"] <= limit and math.isfinite(row["train_loss"])):
            kept = f"The best model so far is {self.directory.model}. " if self.history else ""
            multiplier = self.trainer.peaks[0] if self.trainer.config.optimizer == "auto" else 1
            lower = max(min(multiplier / 3, 0.3), LOWEST_MULTIPLIER)
            raise InputError(
                f"training diverged in epoch {row['epoch']}: the validation loss went from "
                f"{self.first_loss:.3g} to {metrics['loss']:.3g}, and {row['skipped_steps']} steps "
                f"had gradients that were not finite. {kept}Start again with --optimizer auto "
                f"--lr {lower:.2g}, and check the labels with "
                "`mlip-muon inspect`."
            )
        if row["skipped_steps"] and self.team.leads:
            logger.warning(
                "Skipped %d steps whose gradients were not finite.", row["skipped_steps"]
            )
        if self.keep and self.team.leads:
            row["drift"] = self.keep.drift()
            logger.info(
                "Epoch %d: remembered forces have drifted by %.1f meV/Å.",
                row["epoch"],
                1000 * row["drift"],
            )
        self.history.append(row | {"seconds": time.monotonic() - self._started})
        if metrics["loss"] < self.best_loss:
            self.best_loss = metrics["loss"]
            self.best.load_state_dict(self.trainer.averaged.state_dict())
        if is_saved(row["epoch"], self.trainer.epochs):
            self.save()

    def save(self) -> None:
        trainer = self.trainer
        content = identity(trainer.config, trainer.dataset) | {
            "split": tuple(torch.from_numpy(x) for x in (trainer.indices, self.held)),
            "frames": torch.from_numpy(trainer.dataset.checksums),
            "asked": self.asked,
            "elements": trainer.model.elements,
            "trainer": trainer.state_dict(),
            "limits": self.limits.state_dict() if self.limits else None,
            "keep": self.keep and self.keep.state,
            "best": self.best.state_dict(),
            "losses": (self.first_loss, self.best_loss),
            "history": self.history,
            "seconds": time.monotonic() - self._started,
        }
        if self.team.leads:
            self.directory.take_over()
            save_checkpoint(self.directory.checkpoint, content)
            self._publish()
        self._saved = time.monotonic()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.trainer.load_state_dict(checkpoint["trainer"])
        self.best.load_state_dict(checkpoint["best"])
        self.first_loss, self.best_loss = checkpoint["losses"]
        self.history, self.asked = checkpoint["history"], checkpoint["asked"]
        self._started -= checkpoint["seconds"]

    def _finished(self, errors: dict[str, Metrics] | None = None) -> Potential:
        """A copy of the best model, with its limits and its card."""
        model = copy.deepcopy(self.best)
        model.limits = copy.deepcopy(self.limits)
        model.card = card(model, self.trainer, self.files, errors)
        return model.to(self.team.device)

    def _publish(self, errors: dict[str, Metrics] | None = None) -> None:
        if self.history:
            save_potential(self._finished(errors), self.directory.model)
            self.directory.write_history(self.history)

    def finish(self) -> Potential:
        trainer, directory = self.trainer, self.directory
        setup.refit_shifts(
            self.best, trainer.dataset, trainer.indices, self.team, trainer.config.references
        )
        if self.team.leads:
            self._publish()
        trainer.averaged.load_state_dict(self._finished().state_dict())
        errors = {
            "training": trainer.validate(trainer.indices),
            "validation": trainer.validate(self.held),
        }
        model, used = self._finished(errors), np.union1d(trainer.indices, self.held)
        unfit = misfits(
            trainer.dataset, used, frame_errors(model, trainer.dataset, used, self.team)
        )
        if self.team.leads:
            self._publish(errors)
            plot_curve(self.history, directory.curve)
            plot_parity(predictions(model, trainer.dataset, self.held), directory.parity)
            logger.info("%s\nThe best model is %s.", error_table(errors), directory.model)
            if trainer.config.init and self.best_loss == self.first_loss:
                logger.info("No epoch beat the starting model, so it has that one's weights.")
            if unfit:
                logger.warning("%s", unfit)
            if trainer.config.error_bars:
                logger.info("Making its error bars, %s.", directory.bars)
                frames = trainer.dataset, trainer.indices, self.held
                if bars := make_bars(model, *frames, trainer.config):
                    bars.save(directory.bars)
        return model.fuse(False).requires_grad_(True)
