"""All that is one number for each matrix: clipping, damping, and the length of a step.

Every tensor is [matrices], and `active` is 1 for those that have a gradient. Only they age.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto import recipe
from mlip_muon.optim.rules.eigenbasis import TINY
from mlip_muon.optim.rules.rule import Step

# `torch.distributed.checkpoint` loads an older state only into the keys that it had.
STORED_AS = "size", "steps", "travel", "grad_size", "spread", "momentum_size", "streak"


class History(NamedTuple):
    size: Tensor  # s: the root mean square of its block's entries at the start
    steps: Tensor  # t, which lengthening sets back
    squared_steps: Tensor  # S: the sum of the squares of its steps, as shares of the size
    grad_norm: Tensor  # n: the running norm of the gradient
    spread: Tensor  # d: the running |log| of a gradient's norm over that
    stretch: Tensor  # f: how much its steps have been lengthened
    vote: Tensor  # v: the running sign of the slope along its last direction


def squared_steps_at(share: Any) -> Any:
    """The S at which annealing has brought a step down to this share."""
    return (recipe.STEP / share - 1) / recipe.ANNEAL


def clip(
    norm: Tensor, history: History, t: Tensor, active: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The gain that cuts a spike and divides by the running norm; and the norm over that."""
    norm = norm + TINY
    # Nothing tells that the first gradient was a spike until the second has come.
    usual = torch.where(t == 2, history.grad_norm.minimum(recipe.SPIKE * norm), history.grad_norm)
    usual = torch.where(usual > 0, usual, norm)
    ratio, clipped = norm / usual, norm.minimum(recipe.CLIP * usual)
    history.grad_norm.lerp_(usual.lerp_(clipped, memory), active)
    return clipped.div_(norm).div_(usual).mul_(active), ratio


def damping(ratio: Tensor, history: History, t: Tensor, active: Tensor) -> Tensor:
    """It rises where batches are unlike each other. One spike must not count for much."""
    history.spread.lerp_(ratio.log_().abs_().clamp_max_(3), active / t.clamp(max=recipe.SETTLED))
    rise = (history.spread / recipe.SPREAD).pow_(3).clamp_(1, recipe.MOST_DAMPING)
    return rise.mul_(recipe.DAMPING)


def share_of_size(history: History, rate: Tensor, active: Tensor) -> Tensor:
    """It rises over the first steps, and anneals as their squares add up."""
    warm = history.steps.clamp(max=recipe.WARMUP).mul_(active).mul_(recipe.STEP / recipe.WARMUP)
    share = warm.div_((recipe.ANNEAL * history.squared_steps).add_(1))
    history.squared_steps.add_((share * rate).square_())
    return share


def lengthen(history: History, slope: Tensor, active: Tensor, step: Step, room: Tensor) -> None:
    """Steps grow while the last direction keeps leading downhill, and else slowly shrink back.

    Args:
        room: The longest step that is allowed, over the one that the multiplier asks for.
    """
    # Any gradient asks for more in the first steps, or when nothing moves.
    votes = (active * step.rate.sign()).mul_(history.steps > recipe.VOTES)
    vote = history.vote.lerp_(slope.sign(), votes / recipe.VOTES)
    growth = (votes * (vote > recipe.MAJORITY)).mul_(recipe.GROWTH - 1).add_(1)
    # Longer steps outrun an old momentum, so the matrix counts as younger.
    history.steps.div_(growth)
    # Steps near the longest anneal as those of new weights do.
    annealed = (history.stretch / room).pow_(3).mul_(recipe.ANNEAL * recipe.STEP**2).add_(1)
    stretch = growth.mul_(history.stretch).div_(annealed)
    stretch.addcmul_(stretch, votes.mul_(vote < 0), value=recipe.SHRINKAGE - 1)
    # A rising multiplier takes the stretch's place, or a warm-up would end in far too long steps.
    stretch.mul_(torch.where(step.rate > step.last_rate, step.last_rate / step.rate, 1))
    history.stretch.lerp_(stretch.minimum(room).clamp_min_(1), step.taken)
