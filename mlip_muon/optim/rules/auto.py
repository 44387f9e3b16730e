"""Auto: whitened momentum, in steps that are a share of each block's own size.

A batch is [count, elements, rows, cols]. The elements of a block share its statistics, and each
has its own momentum. All state is kept in the eigenbases, which saves a third of the products,
and is averaged in place, since these passes are bound by memory. Inside, the elements' axis lies
between the rows and the columns, so that either side's rotation is one product.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules import eigenbasis, pace
from mlip_muon.optim.rules.eigenbasis import TINY
from mlip_muon.optim.rules.recipes import AutoOptions
from mlip_muon.optim.rules.rule import Pace, Rule, Stage


class State(NamedTuple):
    momentum: Tensor  # [count, elements, rows, cols]
    second: Tensor  # [count, rows, cols]
    left_covariance: Tensor | None  # [count, rows, rows]
    left_basis: Tensor | None
    right_covariance: Tensor | None  # [count, cols, cols]
    right_basis: Tensor | None


def _start(weights: Tensor, max_side: int) -> State:
    count, elements, rows, cols = weights.shape
    second = weights.new_zeros(count, rows, cols)
    left, right = (
        eigenbasis.start(second, axis, max_side if second.shape[axis] > 1 else 0) for axis in (1, 2)
    )
    momentum = weights.new_zeros(count, rows, elements, cols).transpose(1, 2)
    return State(momentum, second, *left, *right)


def _rotated(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """left @ x @ right, for each element of [count, rows, elements, cols]."""
    x = x if left is None else torch.bmm(left, x.flatten(2)).view(x.shape)
    return x if right is None else torch.bmm(x.flatten(1, 2), right).view(x.shape)


def _transposed(basis: Tensor | None) -> Tensor | None:
    return None if basis is None else basis.mT


def _evened(second: Tensor, axis: int) -> Tensor:
    """Weights that make the rows (summed over axis 2) or the columns (1) equally large."""
    variance = second.sum(axis, keepdim=True)
    peak = variance.amax((1, 2), keepdim=True).add_(TINY)
    return variance.div_(peak).add_(1e-6).rsqrt_().unsqueeze(2)


def _observe(grad: Tensor, state: State, active: Tensor, recent: Tensor) -> None:
    """SOAP's statistics, as a mean over the elements that are present. Each side's covariance is
    of the gradient with the other side whitened, as in KL-Shampoo (arXiv 2509.03378).
    """
    if grad.shape[2] == 1:
        share, each = (active * recent).squeeze(1), None
        state.second.lerp_(grad.square().squeeze(2), share)
    else:
        present = active.sum(1)
        share, each = present.sign() * recent.amin(1), present.clamp_min_(1).reciprocal_()
        state.second.lerp_(grad.square().sum(2).mul_(each), share)
    for axis, covariance in (1, state.left_covariance), (2, state.right_covariance):
        if covariance is not None:
            x = grad * _evened(state.second, axis)
            x = x.flatten(2) if axis == 1 else x.flatten(1, 2).mT
            product = torch.bmm(x, x.mT)
            covariance.lerp_(product if each is None else product.mul_(each), share)


def direction(grad: Tensor, *inputs: Any) -> tuple[tuple[Tensor, ...], State]:
    """The direction, the lengths of it and of the momentum, and perhaps its largest entry."""
    *numbers, state, step, options = inputs
    paced, left, right = pace.Paced(*numbers), state.left_basis, state.right_basis
    momentum, fresh = state.momentum.transpose(1, 2), paced.fresh.transpose(1, 2)
    grad = grad.mul_(paced.gain).transpose(1, 2).contiguous()
    grad = _rotated(grad, _transposed(left), right)
    _observe(grad, state, step.active, paced.recent)
    momentum.lerp_(grad, fresh)

    root = state.second.sqrt()
    peak = root.amax((1, 2), keepdim=True).clamp_min_(1e-12)
    factor = root.addcmul_(peak, paced.floor.mean(1)).log2_().mul_(-2 * options.constants.power)
    update = grad.lerp_(momentum, 1 - fresh).mul_(factor.exp2_().unsqueeze(2))
    sizes = [_lengths(x) for x in (update, momentum)]
    if options.constants.reach:
        sizes.append(update.abs().amax(3).amax(1))
    update = _rotated(update, left, _transposed(right)).transpose(1, 2)
    return (update, *sizes), state


def _lengths(x: Tensor) -> Tensor:
    """[count, rows, elements, cols] -> [count, elements]. Axes that lie apart reduce slowly."""
    if x.shape[2] == 1:
        return torch.linalg.vector_norm(x.flatten(1), dim=1)
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=3), dim=1)


def refresh(state: State, options: AutoOptions) -> State:
    second, turns = state.second, []
    sides: list[Any] = []
    for axis, covariance, basis in (1, *state[2:4]), (2, *state[4:]):
        turn = None
        if covariance is not None and basis is not None:
            turn, second = eigenbasis.turn(covariance, second, axis)
            covariance, basis = eigenbasis.rotate(covariance, turn, turn), torch.bmm(basis, turn)
        turns.append(turn)
        sides += covariance, basis
    momentum = _rotated(state.momentum.transpose(1, 2), _transposed(turns[0]), turns[1])
    return State(momentum.transpose(1, 2), second, *sides)


def is_due(calls: Any, options: AutoOptions) -> Any:
    return (calls < options.constants.first_refreshes) | (calls % options.refresh == 0)


def longest(count: int, inputs: int, outputs: int, options: AutoOptions) -> tuple[int, int]:
    """A side much longer than the rank of a gradient would cost more to refresh than to use."""
    recipe = options.constants
    if not (thin := recipe.tile):
        return inputs, outputs
    most = [recipe.max_side if count * other >= thin else thin for other in (outputs, inputs)]
    return most[0], most[1]


def scale(inputs: int, outputs: int, options: AutoOptions) -> float:
    """The direction's length is a share of one entry's size."""
    recipe = options.constants
    factor = recipe.vector if outputs == 1 else recipe.embedding if inputs == 1 else 1.0
    return factor * (inputs * outputs) ** 0.5


ENTRYWISE = Rule(
    "entrywise",
    AutoOptions,
    blocks=Stage(direction, lambda weights, *_: _start(weights, 0)),
    pace=Pace(pace.init_entrywise, pace.before, pace.after),
    scale=lambda entries, _, options: options.constants.gain * entries**0.5,
    squares=True,
    decay_rate=0.01,  # that of NequIP's and MACE's Adam, so that a weight decay carries over
)
AUTO = replace(
    ENTRYWISE,
    name="auto",
    blocks=Stage(direction, lambda weights, _, x: _start(weights, x.constants.max_side)),
    pace=Pace(pace.init, pace.before, pace.after),
    scale=scale,
    refresh=refresh,
    is_due=is_due,
    longest=longest,
    max_side=lambda options: options.constants.max_side,
    unblocked=ENTRYWISE,
)
