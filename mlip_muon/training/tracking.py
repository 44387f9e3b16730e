"""A run's losses and its optimizer's health, in TensorBoard or Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from mlip_muon.errors import InputError
from mlip_muon.training.loop import Trainer

EVERY = 50  # steps between two looks at the step sizes

Write = Callable[[dict[str, float], int], None]  # values by name, and the step


def require_logger(name: str | None) -> None:
    if name and find_spec(name) is None:
        raise InputError(f"--log {name} needs that package. Run `pip install {name}`.")


class Tracker:
    """With no `write`, it does nothing."""

    def __init__(self, trainer: Trainer, write: Write | None = None) -> None:
        self.trainer, self.write = trainer, write
        self._before: dict[str, Tensor] = {}
        self.after_step()

    @torch.no_grad()
    def after_step(self) -> None:
        """A step's size is ‖change‖ / ‖weights‖, taken from the weights to suit any optimizer."""
        if self.write is None:
            return
        model, step = self.trainer.model, self.trainer.position.step
        if self._before:
            sizes = {
                f"step_size/{name}": ((model.get_parameter(name) - old).norm() / old.norm()).item()
                for name, old in self._before.items()
            }
            self.write(sizes, step)
        weights = model.named_parameters() if step % EVERY == 0 else ()
        self._before = {name: p.clone() for name, p in weights if p.requires_grad}

    def after_epoch(self, row: dict[str, float]) -> None:
        if self.write is not None:
            values = {key: x for key, x in row.items() if x is not None and key != "step"}
            self.write(values, self.trainer.position.step)


@contextmanager
def tracking(trainer: Trainer, folder: Path) -> Iterator[Tracker]:
    """The first process alone writes."""
    name = trainer.config.log if trainer.team.leads else None
    if name is None:
        yield Tracker(trainer)
        return
    with {"tensorboard": _tensorboard, "wandb": _wandb}[name](trainer, folder) as write:
        yield Tracker(trainer, write)


@contextmanager
def _tensorboard(trainer: Trainer, folder: Path) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    # It hides what an earlier run wrote past this step.
    writer = SummaryWriter(folder / "tensorboard", purge_step=trainer.position.step + 1)

    def write(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    with closing(writer):
        yield write


@contextmanager
def _wandb(trainer: Trainer, folder: Path) -> Iterator[Write]:
    import wandb

    try:
        run = wandb.init(dir=folder, group=folder.absolute().name, config=asdict(trainer.config))
    except wandb.errors.Error as error:
        raise InputError(
            f"wandb did not start ({str(error).rstrip('.')}). Run `wandb login`, or set "
            "WANDB_MODE=offline, and give --resume."
        ) from None
    with run:
        yield lambda values, step: run.log(values, step=step)
