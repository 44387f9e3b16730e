"""How large the steps are beside the weights."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.stepping.schedule import next_rate
from mlip_muon.optim.stepping.stepper import Stepper
from mlip_muon.optim.structure.blocks import Block, matrices

DWARFED = 1 / 3  # of a block's size; SchNet diverged at about a half


def update_sizes(stepper: Stepper) -> dict[str, Tensor]:
    """‖last change‖ / ‖weights‖ of each matrix, by parameter name."""
    sizes = {}
    for entry, weights, change in stepper.last_changes():
        if entry.blocks:
            moved, size = (_norms(x, entry.blocks) for x in (change, weights))
            sizes[entry.name] = torch.where(moved > 0, moved / size, 0)
    return sizes


def _norms(values: Tensor, blocks: Sequence[Block]) -> Tensor:
    flat = values.reshape(-1)
    squares = ([x.view_of(flat).square().sum((1, 2)) for x in y.pieces] for y in matrices(blocks))
    return torch.cat([torch.stack(x).sum(0) for x in squares]).sqrt()


class RateCheck:
    """Warns once if a rule whose steps have a fixed length is given a rate that dwarfs a block."""

    def __init__(self) -> None:
        self._has_warned = False
        # By row: the largest share of a block at a rate of 1, its name, and the first rate.
        self._largest: dict[int, tuple[float, str, float]] = {}

    def measure(self, stepper: Stepper) -> None:
        """Read the weights of a new stepper, and its rates, which may be tensors."""
        self._largest = {}
        for row, driver in () if self._has_warned else stepper.drivers:
            if driver.rule.norms is None or not _torch.has_values(driver.vector):
                continue
            _torch.copy_all(driver.blocks.views(weights := driver.vector.clone()), driver.params)
            batches = driver.blocks.gather(weights)
            norms = torch.cat([torch.linalg.matrix_norm(x).flatten() for x in batches])
            # A block that starts at zero is meant to grow.
            shares = torch.where(norms > 0, driver.rule.norms / norms, 0).tolist()
            owners = [x.parameter for x in driver.blocks.members for _ in range(x.matrix.shape[0])]
            share, owner = max(zip(shares, owners, strict=True))
            found = share, driver.entries[owner].name, next_rate(stepper.checked[row].values)
            self._largest[row] = max(self._largest.get(row, found), found)

    def check(self, stepper: Stepper) -> None:
        for row, (share, name, first) in self._largest.items():
            is_linked = any(its_row == row for its_row, _ in stepper.schedule.linked)
            rate = first if is_linked else next_rate(stepper.checked[row].values)
            if share * rate > DWARFED:
                self._has_warned, self._largest = True, {}
                warnings.warn(
                    f"At a rate of {rate:.3g}, a step changes a block of {name} by "
                    f"{share * rate:.0%} of its size, and training may diverge. Use "
                    "mlip_muon.Auto, whose steps follow each block's size, or lower lr.",
                    stacklevel=4,
                )
                return
