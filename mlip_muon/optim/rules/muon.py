"""Muon: momentum, orthogonalized block by block (github.com/KellerJordan/Muon)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules import newton_schulz
from mlip_muon.optim.rules.options import (
    FLAG,
    FRACTION,
    SHARE,
    decay,
    one_of,
    option,
    rate,
)
from mlip_muon.optim.rules.rule import NoState, Rule, Stage, Step

# The factor on an orthogonal update, from the inputs and outputs of the map, however it is stored.
SCALES: dict[str, Callable[[int, int], float]] = {
    "adam": lambda i, o: 0.2 * max(i, o) ** 0.5,  # entries of about 0.2, like AdamW's
    "original": lambda i, o: max(1, o / i) ** 0.5,
    "spectral": lambda i, o: (o / i) ** 0.5,
    "nequip": lambda i, o: max(1, i / o) ** 0.5,  # the original rule, applied to (input, output)
    "none": lambda i, o: 1.0,
}


@dataclass(frozen=True)
class MuonOptions(newton_schulz.Iteration):
    lr: float = rate(0.1, "The learning rate. The default suits weights of size 1, as e3nn's are.")
    weight_decay: float = decay()
    momentum: Tensor = option(0.95, FRACTION, "The past's share in the momentum.", scheduled=True)
    nesterov: bool = option(True, FLAG, "Whether the update looks one step ahead.")
    average: bool = option(True, FLAG, "Momentum as a moving average, or else as a classical sum.")
    dampening: float = option(0.0, SHARE, "The gradient's share that a classical sum leaves out.")
    scale: str = option("adam", one_of(SCALES), "The factor for a block's shape.")

    def conflict(self) -> tuple[str, str] | None:
        if self.dampening and self.average:
            return "dampening", "applies to a classical sum. Set average=False."
        return None


class Momentum(NamedTuple):
    momentum_buffer: Tensor


def at_rest(weights: Tensor, options: Any) -> Momentum:
    return Momentum(torch.zeros_like(weights))


def accumulate(
    grad: Tensor, state: Momentum, step: Step, options: MuonOptions
) -> tuple[tuple[Tensor], Momentum]:
    """In place, since these passes over all weights are bound by memory."""
    velocity, momentum = state.momentum_buffer, options.momentum
    if options.average:
        velocity.lerp_(grad, step.active * (1 - momentum))
        return (grad.lerp_(velocity, momentum) if options.nesterov else velocity,), state
    velocity.mul_(torch.where(step.active > 0, momentum, 1)).add_(grad, alpha=1 - options.dampening)
    return (grad.addcmul_(velocity, momentum) if options.nesterov else velocity,), state


def direction(
    ahead: Tensor, state: NoState, step: Step, options: MuonOptions
) -> tuple[Tensor, NoState]:
    return newton_schulz.polar_factor(ahead, options), state


MUON = Rule(
    "muon",
    MuonOptions,
    entries=Stage(accumulate, at_rest),
    blocks=Stage(direction),
    scale=lambda inputs, outputs, options: SCALES[options.scale](inputs, outputs),
    length=lambda inputs, outputs: min(inputs, outputs) ** 0.5,
)
