"""Auto's direction for one batch: Nesterov's momentum, whitened in the eigenbases.

All state is kept in the bases, which saves a third of the products. Inside, a batch is
[count, rows, elements, cols], so that either side's rotation is one product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto import storage
from mlip_muon.optim.rules.auto.recipes import Recipe
from mlip_muon.optim.rules.eigenbasis import TINY, State, rotate, rotate_back


class Coefficients(NamedTuple):
    """One of each for every matrix."""

    active: Tensor  # 1 if it has a gradient, or else 0
    gain: Tensor  # on the gradient, which clips it
    momentum_share: Tensor  # 1 − β₁; 0 without a gradient
    statistics_share: Tensor  # 1 − β₂
    damping: Tensor


class Direction(NamedTuple):
    """A batch, and three of [count, elements]."""

    update: Tensor
    norm: Tensor
    peak: Tensor  # its largest entry in the bases, if the recipe bounds that
    momentum_norm: Tensor


def direction(grad: Tensor, stored: State, given: Coefficients, recipe: Recipe) -> Direction:
    state = storage.widened(stored, grad.dtype)
    assert state.momentum is not None
    bases, momentum = (state.left_basis, state.right_basis), state.momentum.transpose(1, 2)
    grad = rotate(grad.mul_(given.gain).transpose(1, 2).contiguous(), *bases)
    _observe(grad, state, given)
    share = given.momentum_share.transpose(1, 2)
    momentum.lerp_(grad, share)
    update = grad.lerp_(momentum, 1 - share).mul_(_whitening(state, given, recipe))
    storage.store(state, stored)
    norm = _norms(update)
    peak = update.abs().amax(3).amax(1) if recipe.reach else norm
    return Direction(rotate_back(update, *bases).transpose(1, 2), norm, peak, _norms(momentum))


def _observe(grad: Tensor, state: State, given: Coefficients) -> None:
    """SOAP's statistics, as a mean over the elements that are present. Each side's covariance is
    of the gradient with the other side whitened, as in KL-Shampoo (arXiv 2509.03378).
    """
    if grad.shape[2] == 1:
        share, each = (given.active * given.statistics_share).squeeze(1), None
        state.exp_avg_sq.lerp_(grad.square().squeeze(2), share)
    else:
        present = given.active.sum(1)
        share = present.sign() * given.statistics_share.amin(1)
        each = present.clamp_min_(1).reciprocal_()
        state.exp_avg_sq.lerp_(grad.square().sum(2).mul_(each), share)
    for axis, covariance, _ in state.sides():
        variance = state.exp_avg_sq.sum(axis, keepdim=True)
        peak = variance.amax((1, 2), keepdim=True).add_(TINY)
        x = grad * variance.div_(peak).add_(1e-6).rsqrt_().unsqueeze(2)
        x = x.flatten(2) if axis == 1 else x.flatten(1, 2).mT
        product = torch.bmm(x, x.mT)
        covariance.lerp_(product if each is None else product.mul_(each), share)


def _whitening(state: State, given: Coefficients, recipe: Recipe) -> Tensor:
    """(√V + λ max √V)^(−2p). On a CPU, `pow` takes twice as long as this."""
    root = state.exp_avg_sq.sqrt()
    peak = root.amax((1, 2), keepdim=True).clamp_min_(1e-12)
    damped = root.addcmul_(peak, given.damping.mean(1))
    return damped.log2_().mul_(-2 * recipe.power).exp2_().unsqueeze(2)


def _norms(x: Tensor) -> Tensor:
    """-> [count, elements]. Axes that lie apart reduce slowly."""
    if x.shape[2] == 1:
        return torch.linalg.vector_norm(x.flatten(1), dim=1, keepdim=True)
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=3), dim=1)
