"""Decide whether a saved state belongs to an optimizer, and which parameter is which."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mlip_muon.optim.engine.blocks import TILES
from mlip_muon.optim.engine.consolidation import SHARE
from mlip_muon.optim.groups.frozen import Frozen
from mlip_muon.optim.groups.options import Defaults
from mlip_muon.optim.groups.split import UNNAMED, Group
from mlip_muon.optim.structure.layouts.registry import ROUTING
from mlip_muon.optim.structure.plan import Entry

Saved = dict[str, Any]


def refusal(difference: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit: {difference}. Nothing was loaded. Build the "
        "optimizer as it was when the state was saved, or load the weights alone."
    )


def _ends_alike(a: str, b: str) -> bool:
    """A container such as `ModuleDict` only adds a prefix."""
    return f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")


def _difference(old: Entry, new: Entry) -> str | None:
    is_unnamed = old.name.startswith(UNNAMED) or new.name.startswith(UNNAMED)
    if not is_unnamed and not _ends_alike(old.name, new.name):
        return f"it has {old.name} where the optimizer has {new.name}"
    if old.shape != new.shape:
        return f"{new.name} had shape {list(old.shape)} and has {list(new.shape)}"
    if old.rule != new.rule:
        return f"{new.name} was under {old.rule} and is under {new.rule}"
    if old.blocks != new.blocks:
        before, now = old.describe_blocks(), new.describe_blocks()
        now = now if now != before else "the same sizes in other places"
        return f"{new.name} had the blocks {before} and has {now}"
    return None


def arranged(
    stored: list[Group], groups: list[Group], frozen: Frozen, defaults: Defaults
) -> list[Group]:
    """The `params` and `plan` with which each group continues the stored one.

    What `frozen` knows is found by name, and takes the place that the stored plan gives it. All
    others must be where they are now.
    """
    if any(group["routing"] > ROUTING for group in stored):
        raise refusal("its plan is from a newer release. Upgrade mlip-muon")
    own = [
        (index, p, Entry.from_plain(fields))
        for index, group in enumerate(groups)
        for p, fields in zip(group["params"], group["plan"], strict=True)
        if p not in frozen.entries
    ]
    by_name = {entry.name: entry for *_, entry in own}
    olds = [(k, Entry.from_plain(x)) for k, group in enumerate(stored) for x in group["plan"]]
    movable = dict(frozen.entries)
    unmoved = by_name.keys() - {entries[None][0] for entries in movable.values()}
    for _, old in olds:  # a changed rule also changes the order, so look for one by name first
        new = by_name.get(old.name) if old.name in unmoved and len(by_name) == len(own) else None
        if new and old.rule != new.rule:
            raise refusal(f"{new.name} was under {old.rule} and is under {new.rule}")

    found: list[Group] = [{"params": [], "plan": ()} for _ in stored]
    total, remaining, moved = len(own) + len(movable) - len(frozen.waiting), deque(own), False
    for index, old in olds:
        candidates = [p for p, x in movable.items() if _ends_alike(x[None][0], old.name)]
        # Two models in one optimizer may share names, and a name may be the end of another.
        candidates.sort(key=lambda p: abs(len(movable[p][None][0]) - len(old.name)))
        at, _, due = remaining[0] if remaining else (None, None, old)
        is_due = at == index and _ends_alike(due.name, old.name) and not _difference(old, due)
        if candidates and not is_due:
            del movable[p := candidates[0]]
            # One that was unfrozen after an upgrade is under the current routing.
            group, routings = groups[min(index, len(groups) - 1)], (stored[index]["routing"], None)
            options = [frozen.entry(p, routing, group, defaults) for routing in routings]
            new = next((x for x in options if not _difference(old, x)), options[0])
        elif remaining:
            at, p, new = remaining.popleft()
            moved |= at != index
        else:
            raise refusal(f"it has {len(olds)} parameters, not {total}; only it has {old.name}")
        if difference := _difference(old, new):
            raise refusal(difference)
        found[index]["params"].append(p)
        found[index]["plan"] += (new.plain(),)
    left = [entry.name for *_, entry in remaining]
    if left := left + [x[None][0] for p, x in movable.items() if p not in frozen.places]:
        raise refusal(f"it has {len(olds)} parameters, not {total}, and lacks {left[0]}")
    if moved or len(stored) != len(groups):
        check_sizes(stored, groups)
        raise refusal("its groups hold other parameters")
    return found


def check_sizes(stored: list[Group], groups: list[Group]) -> None:
    theirs, ours = ([len(group["params"]) for group in x] for x in (stored, groups))
    if theirs != ours:
        raise refusal(f"its groups hold {theirs} parameters, not {ours}")


def check_tensors(name: str, found: Mapping[str, Any], expected: Mapping[str, Tensor]) -> None:
    for key, tensor in expected.items():
        if not isinstance(found.get(key), Tensor) or found[key].shape != tensor.shape:
            hint = f". {SHARE}" * (TILES in found and key not in found)
            raise refusal(f"{name} needs {key} of shape {list(tensor.shape)}{hint}")
