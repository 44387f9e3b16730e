"""The scheduled options and the counts, on the device, where a captured step can follow them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# What every row has, and its value where a rule does not declare it.
COMMON = {"lr": 0.0, "lr_ratio": 1.0, "anneal": 0.0, "weight_decay": 0.0}
# What is kept for each group, and the type in which it is stored.
CLOCK = {"steps": int, "skipped": int, "travel": float, "rate_in_use": float}


class Dials:
    """A row for each set of options. The first rows are the groups' own.

    The rate of a step is `lr_ratio × lr / (1 + anneal × travel)`. Updates have a fixed size, so
    `travel`, the sum of the squared rates, goes as the squared length of the weights' random walk.

    Args:
        rows: The scheduled options, as numbers or as scalar tensors that others write.
        clocks: Each group's counts so far.
        owners: The group of each row.

    Attributes:
        now: For each row, the values of `names` in the current step.
        clocks: For each group, views of its counts.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        clocks: Sequence[Mapping[str, Any]],
        owners: Sequence[int],
        device: torch.device,
    ) -> None:
        # In float32, the squares of a long run would vanish beside their sum. MPS has no more.
        dtype = torch.float32 if device.type == "mps" else torch.float64
        options = list(dict.fromkeys([*COMMON, *(key for row in rows for key in row)]))
        self.names = [*CLOCK, *options, "taken", "refused", "rate"]
        self._settings = torch.ones(len(options) + 1, len(rows), dtype=dtype, device=device)
        self._cells = [dict(zip(options, x, strict=False)) for x in self._settings.unbind(1)]
        self._keys = [{*row} for row in rows]
        self.linked: dict[tuple[int, str], Tensor] = {}
        for index, row in enumerate(rows):
            for key, value in (dict.fromkeys(options, 0.0) | COMMON | dict(row)).items():
                self.write(index, key, value)

        # A small step is bound by its number of calls, so all views are made here.
        self._table = self._settings.new_zeros(len(self.names), len(rows))
        self._clock, self._masked, _ = self._table.split([len(CLOCK), len(options) + 1, 2])
        self._lines = dict(zip(self.names, self._table, strict=True))
        self._counts, self._outcome = self._table[:2], self._table[-3:-1]  # taken, and refused
        self._ones = self._settings.unbind()[-1]
        self.now = self._table.unbind(1)
        self.clocks = [dict(zip(CLOCK, x, strict=False)) for x in self.now[: len(clocks)]]
        for own, given in zip(self.clocks, clocks, strict=True):
            for key, cell in own.items():
                _assign(cell, given[key])
        self._anneals = any("anneal" in row for row in rows)
        has_guests = len(rows) > len(clocks)
        self._owners = torch.tensor(owners, device="cpu").to(device) if has_guests else None

    def continue_from(self, other: "Dials") -> None:
        self._settings.copy_(other._settings)
        self._table.copy_(other._table)
        self.linked = other.linked

    def has(self, row: int, key: str) -> bool:
        return key in self._keys[row]

    def write(self, row: int, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.linked[row, key] = value
        else:
            self.linked.pop((row, key), None)
            self._cells[row][key].fill_(value)  # it needs no transfer from the host

    def are_sound(self) -> Tensor:
        """Take in the values that are tensors. The host has checked only the others."""
        for (row, key), value in self.linked.items():
            self._cells[row][key].copy_(value)
        is_sound = (self._settings.isfinite() & (self._settings >= 0)).all()
        self._settings.nan_to_num_()
        return is_sound

    def begin(self, ok: Tensor) -> None:
        """Fill in `now`. In a skipped step, the options and the rate are 0."""
        line = self._lines
        if self._owners is not None:
            self._clock.copy_(self._clock.index_select(1, self._owners))
        torch.mul(self._settings, ok, out=self._masked)
        torch.sub(self._ones, line["taken"], out=line["refused"])
        if self._anneals:
            line["lr"].div_(torch.addcmul(self._ones, line["anneal"], line["travel"]))
        torch.mul(line["lr"], line["lr_ratio"], out=line["rate"])

    def end(self) -> None:
        """Count the step."""
        line = self._lines
        self._counts.add_(self._outcome)
        line["rate_in_use"].lerp_(line["rate"], line["taken"])
        if self._anneals:
            line["travel"].addcmul_(line["lr"], line["lr"] * line["anneal"].sign())


def _assign(cell: Tensor, value: Any) -> None:
    if isinstance(value, Tensor):
        cell.copy_(value)
    else:
        cell.fill_(value)
