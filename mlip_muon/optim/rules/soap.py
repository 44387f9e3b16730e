"""SOAP: Adam in the eigenbasis of each block's gradients (Vyas et al., arXiv 2409.11321)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis, newton_schulz
from mlip_muon.optim.rules.eigenbasis import TINY, rotate, rotate_back
from mlip_muon.optim.rules.muon import Momentum, at_rest
from mlip_muon.optim.rules.options import (
    COUNT,
    FLAG,
    FRACTION,
    POSITIVE,
    SIZE,
    Options,
    Range,
    decay,
    is_number,
    option,
    rate,
)
from mlip_muon.optim.rules.rule import Rule, Stage, Step

POWER = Range(lambda v: is_number(v) and 0 < v <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class SOAPOptions(Options):
    lr: float = rate(0.4, "The learning rate before annealing, on the scale of `Muon`'s.")
    anneal: float = rate(1.0, "The rate is `lr / (1 + anneal × the sum of its earlier squares)`.")
    weight_decay: float = decay()
    momentum: Tensor = option(0.985, FRACTION, "The past's share in it.", scheduled=True)
    momentum_warmup: float = option(5.0, SIZE, "The momentum of step t is at most t / (t + this).")
    beta2: float = option(0.9, FRACTION, "The past's share in second moments and covariances.")
    power: float = option(0.65, POWER, "Of the second moment in the divisor. Adam's is 0.5.")
    eps: float = option(1e-5, POSITIVE, "The floor of that moment's root, relative to the largest.")
    refresh: int = option(10, COUNT, "Steps between updates of the eigenbases.")
    max_side: int = option(128, COUNT, "The longest side that is rotated. It bounds the cost.")
    orthogonalize: bool = option(False, FLAG, "Whether to orthogonalize the update, as Muon does.")


class State(NamedTuple):
    second: Tensor  # [count, rows, cols], in the eigenbasis
    left_covariance: Tensor | None  # [count, rows, rows]
    left_basis: Tensor | None
    right_covariance: Tensor | None  # [count, cols, cols]
    right_basis: Tensor | None


def init(weights: Tensor, entries: Tensor, options: SOAPOptions) -> State:
    left, right = (eigenbasis.start(weights, axis, options.max_side) for axis in (1, 2))
    return State(torch.zeros_like(weights), *left, *right)


def accumulate(
    grad: Tensor, state: Momentum, step: Step, options: SOAPOptions
) -> tuple[tuple[Tensor, Tensor], Momentum]:
    """The gradient, and Nesterov's momentum."""
    t = step.before + 1
    momentum = t.div_(t + options.momentum_warmup).clamp_max_(options.momentum)
    state.momentum_buffer.lerp_(grad, step.active - step.active * momentum)
    return (grad, torch.lerp(grad, state.momentum_buffer, momentum)), state


def direction(
    grad: Tensor, ahead: Tensor, state: State, step: Step, options: SOAPOptions
) -> tuple[Tensor, State]:
    """It has length 1, so the moments need no bias correction. They are averaged in place."""
    bases, share = (state.left_basis, state.right_basis), step.active * (1 - options.beta2)
    state.second.lerp_(rotate(grad, *bases).square(), share)
    if state.left_covariance is not None:
        state.left_covariance.lerp_(torch.bmm(grad, grad.mT), share)
    if state.right_covariance is not None:
        state.right_covariance.lerp_(torch.bmm(grad.mT, grad), share)

    root = state.second.sqrt()
    unit = step.active / root.amax((1, 2), keepdim=True).clamp_min_(TINY)
    floor = max(options.eps, TINY**0.5)  # so that no power of it overflows
    # On a CPU, `pow` takes twice as long as this.
    factor = root.mul_(unit).add_(floor).log_().mul_(-2 * options.power).exp_()
    update = rotate_back(rotate(ahead.mul_(unit), *bases).mul_(factor), *bases)
    if options.orthogonalize:
        update = newton_schulz.polar_factor(update, newton_schulz.Iteration()).to(grad.dtype)
    return update.div_(
        torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True).clamp_min_(TINY)
    ), state


SOAP = Rule(
    "soap",
    SOAPOptions,
    entries=Stage(accumulate, at_rest),
    blocks=Stage(direction, init),
    scale=lambda inputs, outputs, options: 0.2 * (inputs * outputs) ** 0.5,  # entries of 0.2
    refresh=eigenbasis.refresh,
    max_side=lambda options: options.max_side,
    length=lambda inputs, outputs: 1.0,
    squares=True,
)
