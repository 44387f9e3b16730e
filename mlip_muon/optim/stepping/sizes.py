"""How large the steps are beside the weights."""

import warnings
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.stepping.parts import tiles_of
from mlip_muon.optim.stepping.schedule import next_rate
from mlip_muon.optim.stepping.stepper import Stepper
from mlip_muon.optim.structure.blocks import matrices
from mlip_muon.optim.structure.plan import Entries

DWARFED = 1 / 3  # of a block's size; SchNet diverged at about a half


def update_sizes(stepper: Stepper, entries: Entries, rule: type[Rule[Any]]) -> dict[str, Tensor]:
    """‖last change‖ / ‖weights‖ of each matrix, by parameter name. Its tiles add up."""
    squares, sizes = stepper.squared_norms(), {}
    for p, entry in entries.items():
        order, wholes = count(), matrices(entry.blocks)
        if wholes and p.numel():
            parts = ([squares[p, next(order)] for _ in tiles_of(x, rule)] for x in wholes)
            moved, size = torch.cat([torch.stack(x).sum(0) for x in parts], 1).sqrt()
            sizes[entry.name] = torch.where(moved > 0, moved / size, 0)
    return sizes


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
            norms = driver.squared_norms()[1].sqrt()
            # A block that starts at zero is meant to grow.
            shares = torch.where(norms > 0, driver.rule.norms / norms, 0).cpu()
            members = driver.blocks.by_member(shares)
            share, owner = max((max(own.tolist()), x.parameter) for x, own in members)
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
