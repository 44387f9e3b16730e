"""Let the elements of a block learn from each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import Recipe

MANY = 16  # elements. With fewer, each has gradients enough of its own.
NOBLE_GASES = 0, 2, 10, 18, 36, 54, 86, 118


def place(z: int) -> tuple[int, int, float]:
    """Period and group; and the way through the f-block, which lies behind group 3, from 0 to 1."""
    period = next(k for k, last in enumerate(NOBLE_GASES) if z <= last)
    from_left, from_right = z - NOBLE_GASES[period - 1], NOBLE_GASES[period] - z
    if from_left <= 2 and from_right:
        return period, from_left, 0
    return (period, 18 - from_right, 0) if from_right < 15 else (period, 3, (from_left - 3) / 14)


def neighbours(numbers: Sequence[int], recipe: Recipe) -> Tensor | None:
    """[elements, elements]: how much of each one's step an element takes. It is 1 of its own."""
    if not recipe.shared or len(numbers) < MANY:
        return None
    places = torch.tensor([*map(place, numbers)], dtype=torch.float64, device="cpu")
    return (places[:, None] - places).norm(dim=2).neg().exp()


def sharing(steps: Tensor, active: Tensor, recipe: Recipe) -> Tensor | None:
    """√k for a block whose k present elements share a step, and 0 for another. None if none can.

    [count, elements, 1, 1] -> [count, 1, 1, 1].
    """
    if not recipe.shared or steps.shape[1] < MANY:
        return None
    are_many = steps.sign().sum(1, keepdim=True) >= MANY
    # Experts, and the channels of a learnt embedding, are in every batch. They are no elements.
    were_absent = steps.amin(1, keepdim=True) < steps.amax(1, keepdim=True)
    return active.sum(1, keepdim=True).sqrt_() * (are_many & were_absent)


def shorten_momentum(beta1: Tensor, root: Tensor | None, momentum: Tensor) -> None:
    """The shared step has already averaged over elements, so it needs less averaging over time."""
    if root is not None:
        beta1.clamp_max_(momentum**root)


def add_shared_step(
    update: Tensor, root: Tensor | None, neighbours: Tensor | None, recipe: Recipe
) -> None:
    """Every element also takes the sum of the steps, as if each matrix were a shared one plus its
    own. Noise then moves the shared one by a fixed share, and what the elements agree on by more.

    Where the elements are known, each also takes a part of its neighbours' steps.
    """
    if root is None:
        return
    shares, root = root.sign(), root.clamp(min=1)
    shared = update.sum(1, keepdim=True).mul_(shares * recipe.shared / root)
    if neighbours is not None and len(neighbours) == update.shape[1]:
        spread = torch.bmm(neighbours.expand(len(update), -1, -1), update.flatten(2))
        update.lerp_(spread.view(update.shape), shares)
    update.add_(shared)
