"""Let the elements of a block learn from each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.recipe import SHARED
from mlip_muon.optim.rules.rule import Blocks

MANY = 16  # elements. With fewer, each has gradients enough of its own.
NOBLE_GASES = 0, 2, 10, 18, 36, 54, 86, 118


def place(z: int) -> tuple[int, int, float]:
    """Period and group; and the way through the f-block, which lies behind group 3, from 0 to 1."""
    period = next(k for k, last in enumerate(NOBLE_GASES) if z <= last)
    from_left, from_right = z - NOBLE_GASES[period - 1], NOBLE_GASES[period] - z
    if from_left <= 2 and from_right:
        return period, from_left, 0
    return (period, 18 - from_right, 0) if from_right < 15 else (period, 3, (from_left - 3) / 14)


def neighbours(numbers: Sequence[int]) -> Tensor:
    """[elements, elements]: how much of each other's step an element takes, beside the shared."""
    places = torch.tensor([*map(place, numbers)], dtype=torch.float64, device="cpu")
    return (places[:, None] - places).norm(dim=2).neg().exp().fill_diagonal_(0)


class SharedSteps:
    """Every element also takes the sum of the steps, as if its matrix were a shared one plus its
    own. Noise then moves the shared one by a fixed share, and what the elements agree on by more.

    Only blocks with a matrix for each element that the model names take part.
    """

    def __init__(self, blocks: Blocks, entries: Tensor, may_share: bool) -> None:
        self.blocks, count = blocks, len(blocks.elements)
        # One element's shift says nothing of another's.
        self.are_matrices = blocks.split(entries > 1)
        self.are_mixed = [may_share and MANY <= count == x.shape[1] for x in self.are_matrices]
        if any(self.are_mixed):
            self.neighbours = neighbours(blocks.elements).to(entries)
            self.own = torch.eye(count, dtype=entries.dtype, device=entries.device)

    def mixing(
        self, steps: Tensor, active: Tensor, beta1: Tensor, momentum: Tensor
    ) -> list[Tensor | None]:
        """For each batch, [count, to element, from element]. It shortens `beta1` in place, since a
        mean over elements needs less of one over time. The first three are [matrices].
        """
        found: list[Tensor | None] = [None] * len(self.are_mixed)
        if not any(self.are_mixed):
            return found
        batches = zip(*map(self.blocks.split, (steps, active, beta1)), strict=True)
        for k, (t, present, beta) in enumerate(batches):
            if self.are_mixed[k]:
                # One that has never had a gradient is masked, or is not in the data. It must stay.
                seen = t.sign() * self.are_matrices[k]
                # Experts, and the channels of a learnt embedding, are in every batch.
                were_absent = t.amin(1, keepdim=True) < t.amax(1, keepdim=True)
                shares = were_absent & (seen.sum(1, keepdim=True) >= MANY)
                root = present.sum(1, keepdim=True).mul_(shares).clamp_min_(1).sqrt_()
                beta.clamp_max_(momentum**root)
                others = self.neighbours + SHARED / root[..., 0]
                found[k] = torch.addcmul(self.own, others, (seen * shares)[..., 0])
        return found
