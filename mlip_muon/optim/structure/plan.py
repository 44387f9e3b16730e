"""The plan: what the optimizer does with each parameter, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from mlip_muon.optim.structure.blocks import Block, Matrix, matrices
from mlip_muon.tables import table


class Entry(NamedTuple):
    """One parameter. It has `blocks` only under a matrix rule."""

    name: str
    shape: tuple[int, ...]
    rule: str
    decay: bool
    reason: str
    blocks: tuple[Block, ...] = ()

    def plain(self) -> tuple[Any, ...]:
        """Built-in types alone, which load with `weights_only=True`."""
        return (*self[:-1], tuple(tuple(block) for block in self.blocks))

    @classmethod
    def from_plain(cls, fields: Any) -> "Entry":
        name, shape, rule, decay, reason, blocks = fields
        return cls(name, tuple(shape), rule, decay, reason, tuple(map(Block.from_plain, blocks)))

    def describe_blocks(self) -> str:
        """Such as `32x96, 3*(32x32)`, in inputs x outputs."""
        return describe(matrices(self.blocks))


Entries = dict[Tensor, Entry]


def describe(found: Iterable[Matrix]) -> str:
    counts: Counter[str] = Counter()
    for (count, inputs, outputs), _ in found:
        counts[f"{inputs}x{outputs}"] += count
    return ", ".join(size if n == 1 else f"{n}*({size})" for size, n in counts.items()) or "-"


@dataclass(frozen=True)
class Plan:
    """The entries of a model's trainable parameters. `print` it for a table.

    An optimizer's own plan also has `remarks` by name, and `Auto`'s has `notes` below the table.
    """

    entries: tuple[Entry, ...]
    remarks: Mapping[str, str] = field(default_factory=dict, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, name: str) -> Entry:
        return {entry.name: entry for entry in self}[name]

    def shares(self) -> dict[str, float]:
        """The fraction of the weights under each rule."""
        sizes: Counter[str] = Counter()
        for entry in self:
            sizes[entry.rule] += prod(entry.shape)
        return {rule: size / max(sizes.total(), 1) for rule, size in sizes.items()}

    def summary(self) -> str:
        count = sum(matrix.shape[0] for entry in self for matrix in matrices(entry.blocks))
        share = sum(map(self.shares().__getitem__, {entry.rule for entry in self if entry.blocks}))
        return (
            f"found {count} matrices, with {share:.1%} of the weights. "
            "print(optimizer.plan) lists them, and so does the log at the level DEBUG."
        )

    def __str__(self) -> str:
        rows = [("parameter", "shape", "rule", "decay", "blocks", "reason")]
        for x in self:
            reason = "; ".join(filter(None, [x.reason, self.remarks.get(x.name)]))
            decay = "yes" if x.decay else "no"
            rows.append((x.name, str(list(x.shape)), x.rule, decay, x.describe_blocks(), reason))
        shares = ", ".join(f"{rule} {share:.1%}" for rule, share in self.shares().items())
        return "\n".join([table(rows, "<"), f"Share of the weights: {shares}", *self.notes])
