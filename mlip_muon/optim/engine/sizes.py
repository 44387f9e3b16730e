"""How large the steps are beside the weights."""

import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.driver import Driver
from mlip_muon.optim.engine.stepper import Stepper
from mlip_muon.optim.structure.blocks import Block, matrices

DWARFED = 1 / 3  # of a block's size; SchNet diverged at about a half


def _matrix_drivers(stepper: Stepper) -> Iterator[tuple[int, Driver]]:
    for row, driver in stepper.drivers:
        if isinstance(driver, Driver) and driver.entries[0].blocks:
            yield row, driver


def update_sizes(stepper: Stepper) -> dict[str, Tensor]:
    """‖last change‖ / ‖weights‖ of each matrix, by parameter name."""
    sizes = {}
    for entry, weights, change in stepper.last_changes():
        if entry.blocks:
            moved, size = (_lengths(x, entry.blocks) for x in (change, weights))
            sizes[entry.name] = torch.where(moved > 0, moved / size, 0)
    return sizes


def _lengths(values: Tensor, blocks: Sequence[Block]) -> Tensor:
    flat = values.reshape(-1)

    def squares(piece: Block) -> Tensor:
        view = flat.as_strided(piece.shape, piece.strides, flat.storage_offset() + piece.offset)
        return view.square().sum((1, 2))

    return torch.cat(
        [torch.stack([*map(squares, x.pieces)]).sum(0) for x in matrices(blocks)]
    ).sqrt()


class Lookout:
    """Warns once if a rule whose steps have a fixed length is given a rate that dwarfs a block."""

    def __init__(self) -> None:
        self._has_warned = False
        self._blocks: dict[int, tuple[float, str]] = {}  # by row: the largest share at a rate of 1
        self._rates: dict[int, float] = {}

    def survey(self, stepper: Stepper) -> None:
        """Read the weights of a new engine, and its rates, which may be tensors."""
        self._blocks = {}
        for row, driver in () if self._has_warned else _matrix_drivers(stepper):
            rule, values = driver.rule, stepper.sections[row].values
            if not rule.length or not _torch.has_values(driver.vector):
                continue
            self._rates[row] = float(values["lr"] * values["lr_ratio"])
            members, norms = zip(*driver.lengths(), strict=True)
            # A block that starts at zero is meant to grow.
            smallest = torch.stack([torch.where(x > 0, x, math.inf).min() for x in norms]).tolist()
            for member, norm in zip(members, smallest, strict=True):
                (_, i, o), name = member.matrix.shape, driver.entries[member.parameter].name
                share = rule.scale(i, o, driver.options) * rule.length(i, o) / norm
                self._blocks[row] = max(self._blocks.get(row, (0, "")), (share, name))

    def check(self, stepper: Stepper) -> None:
        for row, (share, name) in self._blocks.items():
            lr, ratio = (stepper.sections[row].values[key] for key in ("lr", "lr_ratio"))
            is_known = not isinstance(lr, Tensor) and not isinstance(ratio, Tensor)
            rate = lr * ratio if is_known else self._rates[row]
            if share * rate > DWARFED:
                self._has_warned, self._blocks = True, {}
                warnings.warn(
                    f"At a rate of {rate:.3g}, a step changes a block of {name} by "
                    f"{share * rate:.0%} of its size, and training may diverge. Use "
                    "mlip_muon.Auto, whose steps follow each block's size, or lower lr.",
                    stacklevel=4,
                )
                return
