"""Let the elements of a block learn from each other."""

from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import Recipe

MANY = 16  # elements. With fewer, each has gradients enough of its own.


def add_shared_step(update: Tensor, steps: Tensor, active: Tensor, recipe: Recipe) -> None:
    """Every element also takes the sum of the steps, as if each matrix were a shared one plus its
    own. Noise then moves the shared one by a fixed share, and what the elements agree on by more.

    `update` is [count, elements, rows, cols], and the others are [count, elements, 1, 1].
    """
    if not recipe.shared or update.shape[1] < MANY:
        return
    are_many = steps.sign().sum(1, keepdim=True) >= MANY
    # Experts, and the channels of a learnt embedding, are in every batch. They are no elements.
    were_absent = steps.amin(1, keepdim=True) < steps.amax(1, keepdim=True)
    factor = active.sum(1, keepdim=True).clamp_min_(1).rsqrt_().mul_(recipe.shared)
    update.add_(update.sum(1, keepdim=True).mul_(factor * (are_many & were_absent)))
