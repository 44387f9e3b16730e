"""The matrices on which a rule works."""

import math
from collections.abc import Iterable
from typing import Any

from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.structure.blocks import Block, Matrix, matrices
from mlip_muon.optim.structure.plan import Entry, Plan, describe
from mlip_muon.optim.structure.tiles import tiles


def parts_of(entry: Entry, rule: Rule, options: Any) -> list[Matrix]:
    """A parameter with no blocks is one column."""
    if not rule.blocks:
        return []
    whole = matrices(entry.blocks or [Block.dense(math.prod(entry.shape), 1, transposed=True)])
    if not rule.longest:
        return whole
    return [tile for x in whole for tile in tiles(x, rule.longest(*x.shape, options))]


def state_size(part: Matrix, max_side: int) -> int:
    """The entries of Auto's momentum, second moment, covariances and bases for one part."""
    count, *sides = part.shape
    return (count + 1) * math.prod(sides) + sum(2 * n**2 for n in sides if 1 < n <= max_side)


def remark(entry: Entry, rule: Rule, options: Any) -> str:
    """What the plan must add, where a rule that rotates does not take a block as it is."""
    if not rule.max_side:
        return ""
    parts, longest = parts_of(entry, rule, options), rule.max_side(options)
    if any(max(part.shape[1:]) > longest for part in parts):
        return f"sides above {longest} are not rotated"
    return f"rotated as {describe(parts)}" if len(parts) > len(matrices(entry.blocks)) else ""


def detailed_plan(members: Iterable[tuple[Entry, Rule, Any]], has_size: bool) -> Plan:
    """From each entry with its rule and that rule's options."""
    entries, remarks, size = [], {}, 0
    for entry, rule, options in members:
        entries.append(entry)
        remarks[entry.name] = remark(entry, rule, options)
        longest = rule.max_side(options) if rule.max_side else 0
        size += sum(state_size(part, longest) for part in parts_of(entry, rule, options))
    return Plan(tuple(entries), remarks, size if has_size else None)
