"""Auto's work on matrices, in torch's operators. `kernel/` does the same on a CPU.

The direction is Nesterov's momentum, whitened in the eigenbases. All state is kept in the bases,
which saves a third of the products. Inside, a batch is [count, rows, elements, cols], so that
either side's rotation is one product.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.rules.auto.recipe import POWER
from mlip_muon.optim.rules.eigenbasis import TINY, State, rotate, rotate_back
from mlip_muon.optim.rules.rule import Blocks


class Coefficients(NamedTuple):
    """One of each for every matrix."""

    active: Tensor  # 1 if it has a gradient, or else 0
    gain: Tensor  # on the gradient, which clips it
    momentum_share: Tensor  # 1 − β₁; 0 without a gradient
    statistics_share: Tensor  # 1 − β₂; a block takes the least of its elements'
    damping: Tensor  # a block takes the mean of its elements'


class Measures(NamedTuple):
    """Of each matrix's direction. All are 0 without a gradient."""

    norm: Tensor
    peak: Tensor  # its largest entry in the bases
    slope: Tensor  # ⟨gradient, the last direction⟩: above 0 if that still leads downhill


class Batched:
    """A step calls `read`, `direction` and `write`, and hands what one holds on to the next."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks

    def read(self, grad: Tensor) -> tuple[Any, Tensor]:
        """The gradient, and the norm of each matrix of it."""
        batches = self.blocks.gather(grad)
        return batches, joined(torch.linalg.vector_norm(x, dim=(2, 3)) for x in batches)

    def direction(self, held: Any, given: Coefficients) -> tuple[Any, Measures]:
        """Advance the statistics and the momentum."""
        batches = zip(held, self.blocks.states, self.blocks.split(torch.stack(given)), strict=True)
        found = [_direction(x, state, Coefficients(*own.unbind())) for x, state, own in batches]
        measures = [joined(x[k] for _, x in found) for k in range(len(Measures._fields))]
        return [update for update, _ in found], Measures(*measures)

    def write(
        self, held: Any, factors: Tensor, mixing: Sequence[Tensor | None], vector: Tensor
    ) -> None:
        """Scale each direction. `mixing` is [count, to element, from element] for a batch."""
        updates = [
            x * factor if mix is None else torch.bmm(mix, (x * factor).flatten(2)).view(x.shape)
            for x, factor, mix in zip(held, self.blocks.split(factors), mixing, strict=True)
        ]
        self.blocks.scatter(updates, None, vector)

    def refresh(self, is_due: Tensor) -> None:
        eigenbasis.refresh(self.blocks.states, is_due)


def joined(numbers: Iterable[Tensor]) -> Tensor:
    """[count, elements] of each batch -> [matrices]."""
    return torch.cat([x.reshape(-1) for x in numbers])


def _direction(grad: Tensor, state: State, given: Coefficients) -> tuple[Tensor, Measures]:
    assert state.momentum is not None
    bases, momentum = (state.left_basis, state.right_basis), state.momentum.transpose(1, 2)
    grad = rotate(grad.mul_(given.gain).transpose(1, 2).contiguous(), *bases)
    _observe(grad, state, given)
    share, whitening = given.momentum_share.transpose(1, 2), _whitening(state, given)
    slope = (grad * whitening).mul_(momentum).sum(3).sum(1)
    momentum.lerp_(grad, share)
    update = grad.lerp_(momentum, 1 - share).mul_(whitening).mul_(given.active.transpose(1, 2))
    # Axes that lie apart reduce slowly.
    norm = torch.linalg.vector_norm(torch.linalg.vector_norm(update, dim=3), dim=1)
    measures = Measures(norm, update.abs().amax(3).amax(1), slope)
    return rotate_back(update, *bases).transpose(1, 2), measures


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


def _whitening(state: State, given: Coefficients) -> Tensor:
    """(√V + λ max √V)^(−2p). On a CPU, `pow` takes twice as long as this."""
    root = state.exp_avg_sq.sqrt()
    peak = root.amax((1, 2), keepdim=True).clamp_min_(1e-12)
    damped = root.addcmul_(peak, given.damping.mean(1))
    return damped.log2_().mul_(-2 * POWER).exp2_().unsqueeze(2)
