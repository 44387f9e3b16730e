"""Auto's scalars: clipping, damping, restarts and the size of a step.

Every tensor is [matrices], and `active` is 1 for those that have a gradient. Only they age.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import Recipe
from mlip_muon.optim.rules.eigenbasis import TINY

SPREAD_MEMORY = 100  # steps
SPIKE = 3  # the most that one gradient counts for in the spread
STORED_AS = "size", "steps", "travel", "grad_size", "spread", "momentum_size", "streak"


class History(NamedTuple):
    size: Tensor  # s: the root mean square of its block's entries at the start
    steps: Tensor  # t
    squared_steps: (
        Tensor  # S: the sum of the squares of its steps, as shares of the size; < 0 if new
    )
    grad_norm: Tensor  # n: the running norm of the gradient
    spread: Tensor  # d: the running |log| of a gradient's norm over that
    momentum_norm: Tensor
    streak: Tensor  # gradients in a row that speak for a new task


def restart(history: History, active: Tensor, recipe: Recipe) -> None:
    """After long annealing, steps would be too short for a new task."""
    goes_on = 1 - active * (history.streak >= recipe.patience)
    for x in history.steps, history.grad_norm, history.streak:
        x.mul_(goes_on)
    history.squared_steps.clamp_max_(history.squared_steps * goes_on)


def clip(
    norm: Tensor, history: History, t: Tensor, active: Tensor, recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """The gradient's norm in units of the running one: after a spike is cut, and before."""
    usual = torch.where(history.grad_norm > 0, history.grad_norm, norm)
    # Nothing tells that the first gradient was a spike until the second has come.
    usual = torch.where(t == 2, torch.minimum(usual, recipe.jump * norm), usual)
    ratio, clipped = (norm + TINY) / (usual + TINY), torch.minimum(norm, recipe.clip * usual)
    history.grad_norm.lerp_(usual.lerp_(clipped, 1 / t.clamp(max=recipe.memory)), active)
    return clipped.div_(history.grad_norm + TINY), ratio


def damping(ratio: Tensor, history: History, t: Tensor, active: Tensor, recipe: Recipe) -> Tensor:
    """It rises where batches are unlike each other."""
    history.spread.lerp_(ratio.log().abs_().clamp_max_(SPIKE), active / t.clamp(max=SPREAD_MEMORY))
    rise = (history.spread / recipe.spread).pow_(3).clamp_(1, recipe.most_damping)
    return rise.mul_(recipe.damping)


def agrees(
    norm: Tensor, momentum_norm: Tensor, beta1: Tensor, history: History, recipe: Recipe
) -> Tensor:
    """Whether the gradient pointed along the old momentum, by the law of cosines on the new."""
    old, new = beta1 * history.momentum_norm, (1 - beta1) * norm
    return momentum_norm**2 > old**2 + new**2 + 2 * recipe.agreement * old * new


def share_of_size(history: History, rate: Tensor, active: Tensor, recipe: Recipe) -> Tensor:
    """It rises over the first steps, and anneals as their squares add up."""
    warm = (history.steps / recipe.warmup).clamp_max_(1)
    share = warm * recipe.step / (1 + recipe.anneal * history.squared_steps)
    squares = (share * rate).square_()
    if recipe.new_step:  # a new matrix anneals as from scratch, until it has joined the others
        squares = squares.where(history.squared_steps >= 0, squares * recipe.step / recipe.new_step)
    history.squared_steps.addcmul_(active, squares)
    return share.mul_(active)
