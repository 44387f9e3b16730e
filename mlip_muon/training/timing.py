"""Time a few trial steps, and find how many epochs fit. All processes get the same figures."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from mlip_muon.data import Dataset
from mlip_muon.errors import InputError
from mlip_muon.optim.rules.auto.recipe import SETTLED
from mlip_muon.potential import Potential
from mlip_muon.training import bars, setup
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import Trainer, make_optimizer
from mlip_muon.training.objective import Objective
from mlip_muon.training.schedule import SAVES

TRIAL_SHARE, LONGEST_TRIAL = 0.02, 20.0  # of the time, and in seconds
SAVE, PLOTS = 0.08, 1.5  # seconds
LATE = 1.1  # times its time that a run may take, for one whole epoch


class TooShort(InputError):
    """Not even one epoch fits into the time."""


def left(deadline: float, team: Team) -> float:
    """In seconds. The `deadline` is on the clock of `time.monotonic`."""
    return _mean(deadline - time.monotonic(), team)


@contextmanager
def quietly(below: int = logging.WARNING) -> Iterator[None]:
    """A trial's optimizer would say all that the run's does."""
    logger = logging.getLogger("mlip_muon")
    level = logger.level
    logger.setLevel(below if logger.getEffectiveLevel() > logging.DEBUG else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def _mean(value: float, team: Team) -> float:
    return team.total(torch.tensor(value, dtype=torch.float64)).item() / team.size


def _seconds(function: Callable[[], object], team: Team) -> float:
    start = time.monotonic()
    function()
    if team.device.type == "cuda":
        torch.cuda.synchronize(team.device)
    return _mean(time.monotonic() - start, team)


def _typical(dataset: Dataset, frames: np.ndarray, count: int) -> np.ndarray:
    """`count` of these frames, of all sizes in their true shares, and in no order."""
    by_size = frames[np.argsort(dataset.records["pairs"][frames], kind="stable")]
    places = ((np.arange(count) + 0.5) * len(frames) / count).astype(int)
    return np.random.default_rng(0).permutation(by_size[places])


def _frame_seconds(trainer: Trainer, size: int, steps: int) -> float:
    """The time for each frame, in batches of this size."""
    frames = _typical(trainer.dataset, trainer.indices, size * steps)
    batches = trainer.dataset.partition(frames, size, trainer.config.batch_edges)
    return sum(_seconds(partial(trainer.step, x), trainer.team) for x in batches) / len(frames)


def _warm_up(trainer: Trainer) -> None:
    """Build what a step needs, and go past the first steps, where the optimizer costs more."""
    trainer.set_rate(0)
    _frame_seconds(trainer, trainer.team.size, 2)
    for group in trainer.optimizer.param_groups:
        group["calls"] = 4 * SETTLED + 1


@quietly()
def step_cost(
    config: TrainConfig, dataset: Dataset, kept: np.ndarray, team: Team
) -> tuple[float, float]:
    """In seconds: the fixed part of a step that is not compiled, and the part of each frame."""
    edges = config.batch_edges or setup.most_edges(config, team)
    config = replace(config, minutes=None, epochs=1, lr=None, compile=False, batch_edges=edges)
    with torch.random.fork_rng(devices=[]):
        model = Potential(config.model, np.flatnonzero(dataset.composition[kept].any(0)).tolist())
    model.to(team.device, getattr(torch, config.dtype)).fuse()
    trainer = Trainer(Objective(model), make_optimizer(model, config), dataset, kept, config, team)
    _warm_up(trainer)
    atoms, pairs = (dataset.records[name][kept].mean() for name in ("atoms", "pairs"))
    few, enough = team.size, 5000 if team.device.type == "cuda" else 150  # frames; atoms
    many = min(few * max(math.ceil(enough / atoms), 3), int(edges / (2 * pairs)))
    sizes, times = [], []
    for count in dict.fromkeys([few, max(many, few)]):
        batch = _typical(dataset, kept, count)
        sizes.append(dataset.records["pairs"][batch].sum() / pairs)
        times.append(min(_seconds(partial(trainer.step, batch), team) for _ in range(4)))
    if sizes[-1] <= sizes[0]:
        return 0.0, times[0] / few
    slope, most = (times[1] - times[0]) / (sizes[1] - sizes[0]), times[1] / sizes[1]
    each = float(np.clip(slope, 0.05 * most, most))
    return times[1] - sizes[1] * each, each


@quietly()
def epochs_within(trainer: Trainer, held: np.ndarray, deadline: float, minutes: float) -> float:
    """So that the run ends at the `deadline`, error bars and all. Restart the trainer after it."""
    team, dataset, kept = trainer.team, trainer.dataset, trainer.indices
    size = min(trainer.batch_size, len(kept))
    _warm_up(trainer)
    step = size * _frame_seconds(trainer, size, 2)
    trial = min(TRIAL_SHARE * 60 * minutes, LONGEST_TRIAL)
    epoch = len(kept) * _frame_seconds(trainer, size, max(round(trial / step), 3))

    def evaluation(count: int, times: int) -> float:
        """Of one frame, among so many."""
        frames = np.split(_typical(dataset, kept, count * times), times)
        return sum(_seconds(partial(trainer.validate, x), team) for x in frames) / (count * times)

    evaluation(1, 1)
    alone, together = evaluation(1, 4), evaluation(min(len(held), 8 * team.size), 1)
    epoch += together * len(held)

    def seconds(epochs: float) -> float:
        end = PLOTS + 3 * together * (len(kept) + len(held))
        if trainer.config.error_bars:
            end += alone * bars.evaluations(epochs, len(kept), len(held))
        return epochs * epoch + SAVE * min(epochs, SAVES) + end

    available = left(deadline, team)
    if (least := 60 * minutes - available + seconds(1)) > LATE * 60 * minutes:
        raise TooShort(
            f"{minutes:g} minutes are too short for one pass over the {len(kept):,} training "
            f"frames. With the start and the end of the run, that takes about {least / 60:.2g} "
            f"minutes here. Give --minutes {math.ceil(least / 4.8) / 10:g}, or fewer frames."
        )
    low, high = 1.0, max(available / epoch, 1.0)
    while high - low > 0.001 * low:
        middle = (low + high) / 2
        low, high = (middle, high) if seconds(middle) < available else (low, middle)
    return min(round(low, 2) if low < 50 else round(low), 10**7)
