"""The plan: what the optimizer does with each parameter, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from mlip_muon.optim.structure.blocks import Block, Matrix, matrices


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


def describe(found: Iterable[Matrix]) -> str:
    counts: Counter[str] = Counter()
    for (count, inputs, outputs), _ in found:
        counts[f"{inputs}x{outputs}"] += count
    return ", ".join(size if n == 1 else f"{n}*({size})" for size, n in counts.items()) or "-"


@dataclass(frozen=True)
class Plan:
    """The entries of a model's trainable parameters. `print` it for a table.

    An optimizer's own plan also has `remarks` by name, and `Auto`'s how its `step` is run, the
    entries of its state, their bytes over those of AdamW's, and the weights at the `start`.
    """

    entries: tuple[Entry, ...]
    remarks: Mapping[str, str] = field(default_factory=dict, compare=False)
    state_size: int | None = field(default=None, compare=False)
    step: str = field(default="", compare=False)
    state_ratio: float = field(default=0.0, compare=False)
    start: str = field(default="", compare=False)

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
        share = sum(
            x for rule, x in self.shares().items() if rule in {e.rule for e in self if e.blocks}
        )
        return (
            f"found {count} matrices, with {share:.1%} of the weights. "
            "print(optimizer.plan) lists them."
        )

    def __str__(self) -> str:
        rows = [("parameter", "shape", "rule", "decay", "blocks", "reason")]
        rows += [
            (
                e.name,
                str(list(e.shape)),
                e.rule,
                "yes" if e.decay else "no",
                e.describe_blocks(),
                "; ".join(filter(None, [e.reason, self.remarks.get(e.name)])),
            )
            for e in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        shares = ", ".join(f"{rule} {share:.1%}" for rule, share in self.shares().items())
        lines.append(f"Share of the weights: {shares}")
        if self.state_size and self.state_ratio:
            memory = f"{self.state_ratio:.2f} times AdamW's memory"
            lines.append(f"State: {self.state_size:,} numbers, {memory}")
        if self.start:
            lines.append(f"Weights: {self.start}")
        if self.step:
            lines.append(f"Step: {self.step}")
        return "\n".join(lines)
