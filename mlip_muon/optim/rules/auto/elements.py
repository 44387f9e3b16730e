"""Let the elements of a block learn from each other."""

from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import Recipe

MANY = 16  # elements. With fewer, each has gradients enough of its own.


def sharing(steps: Tensor, active: Tensor, recipe: Recipe) -> Tensor | None:
    """√k for a block whose k present elements share a step, and 0 for another. None if none can.

    All are [count, elements, 1, 1].
    """
    if not recipe.shared or steps.shape[1] < MANY:
        return None
    are_many = steps.sign().sum(1, keepdim=True) >= MANY
    # Experts, and the channels of a learnt embedding, are in every batch. They are no elements.
    were_absent = steps.amin(1, keepdim=True) < steps.amax(1, keepdim=True)
    return (active.sum(1, keepdim=True).sqrt_() * (are_many & were_absent)).expand_as(steps)


def longest_momentum(momentum: Tensor, root: Tensor | None, like: Tensor) -> Tensor:
    """The shared step has already averaged over elements, so it needs less averaging over time."""
    return momentum.expand_as(like) if root is None else momentum ** root.clamp(min=1)


def add_shared_step(update: Tensor, root: Tensor | None, recipe: Recipe) -> None:
    """Every element also takes the sum of the steps, as if each matrix were a shared one plus its
    own. Noise then moves the shared one by a fixed share, and what the elements agree on by more.
    """
    if root is not None:
        factor = recipe.shared * root[:, :1].sign() / root[:, :1].clamp(min=1)
        update.add_(update.sum(1, keepdim=True).mul_(factor))
