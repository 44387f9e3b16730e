"""How far Auto moves each matrix. Its clocks run only while it has a gradient.

Every tensor here has one number for each matrix, and the state is written in place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules.eigenbasis import TINY
from mlip_muon.optim.rules.recipes import AutoOptions, Recipe
from mlip_muon.optim.rules.rule import Step

SPREAD_MEMORY = 100  # steps
SPIKE = 3  # the most that one gradient counts for in the spread


class Clocks(NamedTuple):
    size: Tensor  # the root mean square of its block's entries at the start
    steps: Tensor
    travel: Tensor  # the sum of the squared rates
    grad_size: Tensor  # the running length of the gradient
    spread: Tensor  # the running |log| of a gradient's length over that
    momentum_size: Tensor  # the momentum's length
    streak: Tensor  # gradients in a row that speak for a new task


class Paced(NamedTuple):
    gain: Tensor  # on the gradient
    fresh: Tensor  # its share in the momentum; 0 without one
    recent: Tensor  # its share in the statistics
    floor: Tensor
    length: Tensor  # of the gradient, after the gain
    is_jump: Tensor


def _size(weights: Tensor, entries: Tensor) -> Tensor:
    return (weights.square().sum((1, 2, 3), keepdim=True) / (entries * weights.shape[1])).sqrt()


def _start(size: Tensor, elements: int) -> Clocks:
    size = size.expand(-1, elements, 1, 1)
    return Clocks(size, *[torch.zeros_like(size)] * (len(Clocks._fields) - 1))


def init(weights: Tensor, entries: Tensor, options: AutoOptions) -> Clocks:
    """A block that starts at zero is taken to become as large as the model's others."""
    size, typical = _size(weights, entries), options.typical_size
    size = torch.where(size > options.constants.zero * typical, size, typical)
    return _start(size, weights.shape[1])


def init_entrywise(weights: Tensor, entries: Tensor, options: AutoOptions) -> Clocks:
    """A bias may start anywhere near zero, and a shift at 1000 eV. Neither tells how far it must
    move, which is as far as a gain of 1 does, or as the matrices do.
    """
    low, high = sorted((1.0, options.typical_size))
    size = _size(weights, entries)
    is_telling = (entries >= 16) & (size > options.constants.zero * options.typical_size)
    return _start(torch.where(is_telling, size, size.clamp(min=low)).clamp(max=high), 1)


def _restart(state: Clocks, active: Tensor, recipe: Recipe) -> None:
    """After long annealing, steps would be too short for a new task."""
    goes_on = 1 - active * (state.streak >= recipe.patience)
    for clock in state.steps, state.travel, state.grad_size, state.streak:
        clock.mul_(goes_on)


def before(length: Tensor, state: Clocks, step: Step, options: AutoOptions) -> Paced:
    """Put the gradient in units of its running length. A spike is cut before anything sees it."""
    recipe, active = options.constants, step.active
    _restart(state, active, recipe)
    t = state.steps.add_(active).clamp(min=1)
    usual = torch.where(state.grad_size > 0, state.grad_size, length)
    # Nothing tells that the first gradient was a spike until the second has come.
    usual = torch.where(t == 2, torch.minimum(usual, recipe.jump * length), usual)
    ratio = (length + TINY) / (usual + TINY)
    state.spread.lerp_(ratio.log().abs_().clamp_max_(SPIKE), active / t.clamp(max=SPREAD_MEMORY))
    floor = (state.spread / recipe.spread).pow_(3).clamp_(1, recipe.most_caution).mul_(recipe.floor)
    clipped, recent = torch.minimum(length, recipe.clip * usual), 1 / t.clamp(max=recipe.memory)
    state.grad_size.lerp_(usual.lerp_(clipped, recent), active)
    tamed = clipped.div_(state.grad_size + TINY)
    momentum = (t / (t + recipe.momentum_warmup)).clamp_max_(options.momentum)
    is_jump = (ratio > recipe.jump).to(t.dtype)
    return Paced(tamed / (length + TINY), active - active * momentum, recent, floor, tamed, is_jump)


def after(
    lengths: list[Tensor], paced: Paced, state: Clocks, step: Step, options: AutoOptions
) -> Tensor:
    """From the lengths of the direction and of the momentum, and the direction's largest entry."""
    recipe, active, (direction, momentum, *peak) = options.constants, step.active, lengths
    # The law of cosines, on the two parts of the new momentum.
    old, new = (1 - paced.fresh) * state.momentum_size, paced.fresh * paced.length
    agrees = momentum**2 > old**2 + new**2 + 2 * recipe.agreement * old * new
    state.streak.lerp_((state.streak + 1) * agrees * paced.is_jump, active)
    state.momentum_size.copy_(torch.where(active > 0, momentum, state.momentum_size))

    # Whitening can put all of a step's length into one direction, which then goes much too far.
    if recipe.reach:
        direction = torch.maximum(direction, peak[0] * step.scale / -recipe.reach)
    warm = (state.steps / recipe.warmup).clamp_max_(1)
    share = warm * recipe.step / (1 + recipe.anneal * state.travel)
    state.travel.addcmul_(active, (share * step.rate).square_())
    return share * state.size / direction.clamp(min=1e-20)
