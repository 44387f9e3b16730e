"""The scheduled options and the counters, on the device, where a captured step can follow them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# What every row has, and its value where a rule does not declare it.
COMMON = {"lr": 0.0, "lr_ratio": 1.0, "anneal": 0.0, "weight_decay": 0.0}
SQUARED_RATES = "travel"  # the key under which a group stores their sum
COUNTERS = {"steps": int, "skipped": int, SQUARED_RATES: float, "rate_in_use": float}


def next_rate(group: Mapping[str, Any]) -> float:
    """As `Schedule` computes it on the device."""
    x = COMMON | dict(group)
    return float(x["lr_ratio"] * x["lr"] / (1 + x["anneal"] * x.get(SQUARED_RATES, 0)))


class Schedule:
    """A row for each group.

    Args:
        rows: The scheduled options, as numbers or as scalar tensors that others write.
        groups: With their counters so far.

    Attributes:
        rows: For each, the values of `names` in the current step.
        counters: For each group, views of its own.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        device: torch.device,
    ) -> None:
        # In float32, the squares of a long run would vanish beside their sum. MPS has no more.
        dtype = torch.float32 if device.type == "mps" else torch.float64
        options = list(dict.fromkeys([*COMMON, *(key for row in rows for key in row)]))
        self.names = [*COUNTERS, *options, "taken", "refused", "rate"]
        self._settings = torch.ones(len(options) + 1, len(rows), dtype=dtype, device=device)
        self._cells = [dict(zip(options, x, strict=False)) for x in self._settings.unbind(1)]
        self.linked: dict[tuple[int, str], Tensor] = {}
        for index, row in enumerate(rows):
            for key, value in (dict.fromkeys(options, 0.0) | COMMON | dict(row)).items():
                self.write(index, key, value)

        # A small step is bound by its number of calls, so all views are made here.
        self._table = self._settings.new_zeros(len(self.names), len(rows))
        self._masked = self._table[len(COUNTERS) : -2]
        self.lines = dict(zip(self.names, self._table, strict=True))
        self._counts, self._outcome = self._table[:2], self._table[-3:-1]  # taken, and refused
        self._ones, self.rows = self._settings.unbind()[-1], self._table.unbind(1)
        self.counters = [dict(zip(COUNTERS, x, strict=False)) for x in self.rows]
        for own, group in zip(self.counters, groups, strict=True):
            for key, cell in own.items():
                (cell.copy_ if isinstance(group[key], Tensor) else cell.fill_)(group[key])
        self._anneals = any("anneal" in row for row in rows)

    def continue_from(self, other: "Schedule") -> None:
        self._settings.copy_(other._settings)
        self._table.copy_(other._table)
        self.linked = other.linked

    def write(self, row: int, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.linked[row, key] = value
        else:
            self.linked.pop((row, key), None)
            self._cells[row][key].fill_(value)  # it needs no transfer from the host

    def read_linked(self) -> Tensor:
        """Take in the values that are tensors, and say whether they are in range."""
        for (row, key), value in self.linked.items():
            self._cells[row][key].copy_(value)
        is_sound = (self._settings.isfinite() & (self._settings >= 0)).all()
        self._settings.nan_to_num_()
        return is_sound

    def begin(self, ok: Tensor) -> None:
        """Fill in `rows`. In a skipped step, the options and the rate are 0."""
        line = self.lines
        torch.mul(self._settings, ok, out=self._masked)
        torch.sub(self._ones, line["taken"], out=line["refused"])
        if self._anneals:
            line["lr"].div_(torch.addcmul(self._ones, line["anneal"], line[SQUARED_RATES]))
        torch.mul(line["lr"], line["lr_ratio"], out=line["rate"])

    def end(self) -> None:
        """Count the step."""
        line = self.lines
        self._counts.add_(self._outcome)
        line["rate_in_use"].lerp_(line["rate"], line["taken"])
        if self._anneals:
            line[SQUARED_RATES].addcmul_(line["lr"], line["lr"] * line["anneal"].sign())
