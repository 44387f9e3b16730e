"""`Auto` against AdamW on a user's own data, in equal times."""

import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from mlip_muon.data.sources import Sources
from mlip_muon.errors import InputError, check_range
from mlip_muon.potential.device import choose_device
from mlip_muon.training.config import TrainConfig
from mlip_muon.training.distributed import Team
from mlip_muon.training.loop import ADAMW_LR, Trainer, make_optimizer
from mlip_muon.training.plots import Curve, check_plot, plot_comparison
from mlip_muon.training.prepare import prepare
from mlip_muon.training.schedule import rate_factor

RATES = ADAMW_LR / 3, ADAMW_LR, ADAMW_LR * 3
POINTS, VALIDATION_FRAMES = 8, 64
# Options of `train` that a comparison sets itself, or has no use for.
FIXED = {"epochs", "optimizer", "lr", "soap_anneal", "soap_power", "init", "keep", "freeze"}
FIXED |= {"log", "error_bars", "minutes"}

logger = logging.getLogger("mlip_muon")


def compare(data: Sources, config: TrainConfig, minutes: float, plot: Path) -> str:
    """Train with each optimizer for an equal share of the time, and say how they ended."""
    check_range("minutes", minutes, 0.001, 1e5)
    check_plot(plot)
    config = replace(config, optimizer="auto", minutes=None, epochs=1)
    trainer, held, _ = prepare(data, config, None, Team(choose_device(config.device)))
    held = held[trainer.dataset.weights[held, 1] > 0]
    if not len(held):
        raise InputError("no validation frame has forces, which are compared. Add some that do.")
    held, start = held[:: math.ceil(len(held) / VALIDATION_FRAMES)], trainer.model.state_dict()
    start, seconds, curves = copy.deepcopy(start), 60 * minutes / (1 + len(RATES)), {}
    for rate in None, *RATES:
        if rate:
            trainer.model.load_state_dict(start)
            config = replace(trainer.config, optimizer="adamw", lr=rate)
            trainer.restart(make_optimizer(trainer.model, config), config)
        name = f"AdamW at {rate:.2g}" if rate else "Auto"
        curves[name] = _curve(trainer, held, seconds)
        logger.info(
            "%s: %.1f meV/Å after %d steps.", name, curves[name][-1][1], trainer.position.step
        )
    plot_comparison(curves, plot)
    return sentence(curves, seconds)


def _batches(trainer: Trainer) -> Iterator[np.ndarray]:
    for epoch in count():
        yield from trainer.batches(epoch)


def _curve(trainer: Trainer, held: np.ndarray, seconds: float) -> Curve:
    """The schedule follows the clock, which stops for validation and for the first step."""
    curve: Curve = []
    spent, batches = 0.0, _batches(trainer)
    while spent < seconds:
        begun = perf_counter()
        trainer.set_rate(rate_factor(max(spent / seconds, 1e-3), trainer.config.warmup))
        trainer.step(next(batches))
        if trainer.team.device.type == "cuda":
            torch.cuda.synchronize(trainer.team.device)
        spent += (perf_counter() - begun) * (trainer.position.step > 0)  # it may compile
        trainer.position.step += 1
        if spent >= seconds * min(1, (len(curve) + 1) / POINTS):
            error = 1000 * trainer.validate(held)["forces_rmse"]
            curve.append((spent, error if math.isfinite(error) else math.inf))
    return curve


def sentence(curves: dict[str, Curve], seconds: float) -> str:
    ours, *others = curves
    best = min(others, key=lambda name: curves[name][-1][1])
    auto, adamw = curves[ours][-1][1], curves[best][-1][1]
    text = (
        f"In {seconds:.3g} s each, Auto reached a validation force error of {auto:.1f} meV/Å, and "
        f"{best}, the best of {len(others)} rates, {adamw:.1f} meV/Å"
    )
    if auto < adamw:
        passed = next(spent for spent, error in curves[ours] if error <= adamw)
        text += f", which Auto had passed after {min(passed, seconds):.2g} s"
    return f"{text}."
