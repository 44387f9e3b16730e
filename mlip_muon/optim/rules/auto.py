"""Auto: whitened momentum, in steps that are a share of each block's own size.

A batch is [count, elements, rows, cols]. The elements of a block share its statistics. Each has
its own momentum and its own clock, which run only while it has a gradient. All state is averaged
in place, since these passes are bound by memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.eigenbasis import TINY
from mlip_muon.optim.rules.options import (
    COUNT,
    FRACTION,
    POSITIVE,
    Options,
    Range,
    decay,
    option,
    rate,
)
from mlip_muon.optim.rules.rule import Rule, Stage, Step


class Recipe(NamedTuple):
    """docs/method.md gives the reasons. A stored state names its recipe, so never edit one."""

    step: float = 0.085  # the first steps, as a share of the block's size
    vector: float = 0.15  # the factor on that for a readout, a bias or a gain
    embedding: float = 1.5  # and for an element's embedding
    warmup: float = 10  # steps
    anneal: float = 35
    momentum_warmup: float = 5  # steps
    memory: float = 20  # steps, of the statistics
    clip: float = 1.5  # times the running length of the gradient
    jump: float = 4  # times that length, from which a gradient may belong to a new task
    agreement: float = 0.3  # the cosine with the momentum that it must also have
    patience: float = 8  # such gradients in a row, after which the block starts afresh
    power: float = 0.7
    floor: float = 3e-4
    max_side: int = 256


RECIPES = {1: Recipe()}
KNOWN = Range(lambda v: v in RECIPES, f"at most {max(RECIPES)}; upgrade mlip-muon for a later one")
ZERO = 1e-3  # of the typical size, below which a block counts as starting at zero


@dataclass(frozen=True)
class AutoOptions(Options):
    lr: float = rate(1.0, "A multiplier of the steps that it chooses, for a scheduler to drive.")
    weight_decay: float = decay()
    lr_ratio: float = rate(1.0, "For a trainer whose rates are absolute.", argument=False)
    momentum: Tensor = option(0.985, FRACTION, "The past's share.", scheduled=True, argument=False)
    refresh: int = option(5, COUNT, "Steps between updates of the eigenbases.", argument=False)
    recipe: int = option(max(RECIPES), KNOWN, "The version of the constants.", argument=False)
    typical_size: float = option(1.0, POSITIVE, "Of the model's matrices.", argument=False)


class State(NamedTuple):
    size: Tensor  # [count, 1, 1, 1]: the root mean square of its entries at the start
    age: Tensor  # [count, 1, 1, 1]: steps in which any element had a gradient
    steps: Tensor  # [count, elements, 1, 1]
    travel: Tensor  # [count, elements, 1, 1]: the sum of the squared rates
    grad_size: Tensor  # [count, elements, 1, 1]: the running length of the gradient
    streak: Tensor  # [count, elements, 1, 1]: gradients in a row that speak for a new task
    momentum: Tensor  # [count, elements, rows, cols]
    second: Tensor  # [count, rows, cols], in the eigenbasis
    left_covariance: Tensor | None  # [count, rows, rows]
    left_basis: Tensor | None
    right_covariance: Tensor | None  # [count, cols, cols]
    right_basis: Tensor | None


def _start(weights: Tensor, size: Tensor, max_side: int) -> State:
    count, elements = weights.shape[:2]
    steps, travel, grad_size, streak = (weights.new_zeros(count, elements, 1, 1) for _ in range(4))
    second = weights.new_zeros(count, *weights.shape[2:])
    left, right = (
        eigenbasis.start(second, axis, max_side if second.shape[axis] > 1 else 0) for axis in (1, 2)
    )
    momentum = torch.zeros_like(weights)
    return State(
        size,
        torch.zeros_like(size),
        steps,
        travel,
        grad_size,
        streak,
        momentum,
        second,
        *left,
        *right,
    )


def _size(weights: Tensor, entries: Tensor) -> Tensor:
    return (weights.square().sum((1, 2, 3), keepdim=True) / (entries * weights.shape[1])).sqrt()


def init(weights: Tensor, entries: Tensor, options: AutoOptions) -> State:
    """A block that starts at zero is taken to become as large as the model's others."""
    size, typical = _size(weights, entries), options.typical_size
    size = torch.where(size > ZERO * typical, size, typical)
    return _start(weights, size, RECIPES[options.recipe].max_side)


def init_entrywise(weights: Tensor, entries: Tensor, options: AutoOptions) -> State:
    """A bias may start anywhere near zero, and a shift at 1000 eV. Neither tells how far it must
    move, which is as far as a gain of 1 does, or as the matrices do.
    """
    low, high = sorted((1.0, options.typical_size))
    size = _size(weights, entries)
    is_telling = (entries >= 16) & (size > ZERO * options.typical_size)
    return _start(weights, torch.where(is_telling, size, size.clamp(min=low)).clamp(max=high), 0)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)


def _left(basis: Tensor | None, x: Tensor) -> Tensor:
    return x if basis is None else basis.unsqueeze(1) @ x


def _right(x: Tensor, basis: Tensor | None) -> Tensor:
    return x if basis is None else torch.bmm(x.flatten(1, 2), basis).view(x.shape)


def _transposed(basis: Tensor | None) -> Tensor | None:
    return None if basis is None else basis.mT


def _evened(second: Tensor, axis: int) -> Tensor:
    """Weights that make the rows (summed over axis 2) or the columns (1) equally large."""
    variance = second.sum(axis, keepdim=True)
    return (variance / (variance.amax((1, 2), keepdim=True) + TINY) + 1e-6).rsqrt().unsqueeze(1)


def _restart(state: State, active: Tensor, recipe: Recipe) -> None:
    """After long annealing, steps would be too short for a new task."""
    goes_on = 1 - active * (state.streak >= recipe.patience)
    for clock in state.steps, state.travel, state.grad_size, state.streak:
        clock.mul_(goes_on)
    state.age.mul_(goes_on.amax(1, keepdim=True))


def _tamed(grad: Tensor, state: State, active: Tensor, t: Tensor, recipe: Recipe) -> Tensor:
    """The gradient in units of its running length. A spike is cut before any statistic sees it."""
    length = _length(grad)
    usual = torch.where(state.grad_size > 0, state.grad_size, length)
    # Nothing tells that the first gradient was a spike until the second has come.
    usual = torch.where(t == 2, torch.minimum(usual, recipe.jump * length), usual)
    along = (grad * state.momentum).sum((2, 3), keepdim=True)
    agrees = along > recipe.agreement * length * _length(state.momentum)
    state.streak.lerp_((state.streak + 1) * (agrees & (length > recipe.jump * usual)), active)
    clipped = torch.minimum(length, recipe.clip * usual)
    state.grad_size.lerp_(usual.lerp_(clipped, t.clamp(max=recipe.memory).reciprocal_()), active)
    return grad.mul_(clipped / (state.grad_size + TINY) / (length + TINY))


def _observe(grad: Tensor, state: State, active: Tensor, recipe: Recipe) -> None:
    """SOAP's statistics, as a mean over the elements that are present. Each side's covariance is
    of the gradient with the other side whitened, as in KL-Shampoo (arXiv 2509.03378).
    """
    present = active.sum(1)
    is_present, each = present.sign(), present.clamp(min=1).reciprocal_()
    share = is_present / state.age.squeeze(1).add_(is_present).clamp(1, recipe.memory)
    left, right = _transposed(state.left_basis), state.right_basis
    half = _left(left, grad)
    state.second.lerp_(_right(half, right).square().sum(1).mul_(each), share)
    if state.left_covariance is not None:
        x = (_right(grad, right) * _evened(state.second, 1)).transpose(1, 2).flatten(2)
        state.left_covariance.lerp_(torch.bmm(x, x.mT).mul_(each), share)
    if state.right_covariance is not None:
        x = (half * _evened(state.second, 2)).flatten(1, 2)
        state.right_covariance.lerp_(torch.bmm(x.mT, x).mul_(each), share)


def direction(grad: Tensor, state: State, step: Step, options: AutoOptions) -> tuple[Tensor, State]:
    recipe, active = RECIPES[options.recipe], step.active
    _restart(state, active, recipe)
    t = state.steps.add_(active).clamp(min=1)
    grad = _tamed(grad, state, active, t, recipe)
    _observe(grad, state, active, recipe)
    momentum = (t / (t + recipe.momentum_warmup)).clamp_max_(options.momentum)
    state.momentum.lerp_(grad, active - active * momentum)

    root = state.second.sqrt().unsqueeze(1)
    root.div_(root.amax((2, 3), keepdim=True).clamp_min_(TINY))
    factor = root.add_(recipe.floor).log_().mul_(-2 * recipe.power).exp_()
    left, right = state.left_basis, state.right_basis
    ahead = grad.lerp_(state.momentum, momentum)
    update = _right(_left(_transposed(left), ahead), right).mul_(factor)

    share = (t / recipe.warmup).clamp_max_(1) * recipe.step / (1 + recipe.anneal * state.travel)
    state.travel.addcmul_(active, (share * step.rate).square_())
    update.div_(_length(update).clamp_min_(TINY)).mul_(share * state.size)
    return _right(_left(left, update), _transposed(right)), state


def scale(inputs: int, outputs: int, options: AutoOptions) -> float:
    """The direction's length is a share of one entry's size."""
    recipe = RECIPES[options.recipe]
    factor = recipe.vector if outputs == 1 else recipe.embedding if inputs == 1 else 1.0
    return factor * (inputs * outputs) ** 0.5


ENTRYWISE = Rule(
    "entrywise",
    AutoOptions,
    blocks=Stage(direction, init_entrywise),
    scale=scale,
    squares=True,
    by_element=True,
    decay_rate=0.01,  # that of NequIP's and MACE's Adam, so that a weight decay carries over
)
AUTO = replace(
    ENTRYWISE,
    name="auto",
    blocks=Stage(direction, init),
    refresh=eigenbasis.refresh,
    unblocked=ENTRYWISE,
)
