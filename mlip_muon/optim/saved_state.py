"""Bring a saved state to the current format, and decide whether it belongs to an optimizer."""

import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mlip_muon.errors import check_format
from mlip_muon.optim.defaults import FORMAT, RECORD
from mlip_muon.optim.engine.driver import TILES
from mlip_muon.optim.groups import UNNAMED, Group
from mlip_muon.optim.roster import Roster
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.structure.blocks import slice_pair
from mlip_muon.optim.structure.layouts.registry import ROUTING
from mlip_muon.optim.structure.plan import Entry

Saved = dict[str, Any]


def _refuse(difference: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit: {difference}. Nothing was loaded. Build the "
        "optimizer as it was when the state was saved, or load the weights alone."
    )


def upgraded(saved: Saved, groups: list[Group]) -> Saved:
    """The state in the current format. `groups` are the optimizer's own."""
    stored = saved.get("param_groups") or [{}]
    for holder in saved.get("mlip_muon", {}), *stored:
        check_format("The optimizer state", holder.get("format", 0), FORMAT)
    if not all("plan" in group for group in stored):
        return _from_nequip(saved, groups)
    if "format" not in stored[0]:
        counts = saved.get("mlip_muon") or _estimated_counts(saved)
        return saved | {"param_groups": upgraded_groups(stored, counts)}
    if any(group["routing"] > ROUTING for group in stored):
        raise _refuse("its plan is from a newer release. Upgrade mlip-muon")
    stored, state = in_eigenbases(stored, saved["state"])
    return saved | {"param_groups": stored, "state": state}


def in_eigenbases(groups: list[Group], state: Mapping[Any, Any]) -> tuple[list[Group], Any]:
    """From format 5 on, `Auto` keeps its momentum and its covariances rotated."""
    state = dict(state)
    for group in (x for x in groups if x["format"] == 4 and x["rule"] == "auto"):
        for p in (p for p in group["params"] if state.get(p)):
            state[p] = own = dict(state[p])
            own[TILES] = torch.tensor(sum(key.startswith("age_") for key in own))
            for k in range(own[TILES]):
                momentum = own[f"momentum_{k}"]
                for side in "left", "right":
                    if (basis := own.get(f"{side}_basis_{k}")) is not None:
                        key = f"{side}_covariance_{k}"
                        own[key] = basis.mT @ own[key] @ basis
                        momentum = basis.mT @ momentum if side == "left" else momentum @ basis
                own[f"momentum_{k}"], length = momentum, momentum.norm(dim=(2, 3), keepdim=True)
                own[f"size_{k}"] = own[f"size_{k}"].expand_as(length)
                own[f"momentum_size_{k}"] = length
                own[f"spread_{k}"] = torch.zeros_like(length)
                del own[f"age_{k}"]
    added = [{"pretrained": False} if x["rule"] == "auto" else {} for x in groups]
    return [new | x | {"format": FORMAT} for new, x in zip(added, groups, strict=True)], state


def upgraded_groups(groups: list[Group], counts: Mapping[str, Any]) -> list[Group]:
    """Groups of formats 1 to 3. Options that they predate get the values that they ran with."""
    added = {"power": 0.5, "momentum_warmup": 0.0}  # in format 2
    groups = [added | x if x["rule"] == "soap" else x for x in groups]
    if any(x["rule"] == "soap" for x in groups):
        groups = [{"anneal": 0.0} | x for x in groups]  # in format 3
    calls, travel = counts["calls"], dict(enumerate(counts.get("travel", ())))
    record = RECORD | {"routing": 1, "calls": calls, "steps": calls}
    record["skipped"] = int(counts["skipped"])
    groups = [x | record | {"travel": float(travel.get(k, 0))} for k, x in enumerate(groups)]
    return [x | {"rate_in_use": next_rate(x)} for x in groups]


def next_rate(group: Group) -> float:
    rate = group["lr"] * group.get("lr_ratio", 1.0)
    return float(rate / (1 + group.get("anneal", 0.0) * group["travel"]))


def _estimated_counts(saved: Saved) -> dict[str, Any]:
    """`torch.distributed.checkpoint` dropped the key in which formats 1 to 3 kept the counts."""
    calls = max((int(x["step"]) for x in saved["state"].values() if "step" in x), default=0)
    travel = []
    for group in saved["param_groups"]:
        lr, anneal = float(group.get("initial_lr", group["lr"])), group.get("anneal", 0)
        travel.append(((1 + 3 * anneal * lr**2 * calls) ** (1 / 3) - 1) / anneal if anneal else 0)
    if any(group.get("anneal") for group in saved["param_groups"]):
        warnings.warn(
            "This state has lost its `mlip_muon` key, which held how far the rate had annealed. "
            f"That is estimated from AdamW's count of {calls} steps, at a constant `lr`.",
            stacklevel=4,
        )
    return {"calls": calls, "skipped": 0, "travel": travel}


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


def arranged(stored: list[Group], groups: list[Group], roster: Roster) -> list[Group]:
    """The `params` and `plan` with which each group continues the stored one.

    The roster's parameters are found by name, in whichever group they were. All others must be
    where they are now.
    """
    own = [
        (index, p, Entry.from_plain(fields))
        for index, group in enumerate(groups)
        for p, fields in zip(group["params"], group["plan"], strict=True)
        if p not in roster.entries
    ]
    by_name = {entry.name: entry for *_, entry in own}
    olds = [(k, Entry.from_plain(x)) for k, group in enumerate(stored) for x in group["plan"]]
    movable = dict(roster.entries)
    unmoved = by_name.keys() - {entries[None][0] for entries in movable.values()}
    for _, old in olds:  # a changed rule also changes the order, so look for one by name first
        new = by_name.get(old.name) if old.name in unmoved and len(by_name) == len(own) else None
        if new and old.rule != new.rule:
            raise _refuse(f"{new.name} was under {old.rule} and is under {new.rule}")

    found: list[Group] = [{"params": [], "plan": ()} for _ in stored]
    total, remaining, moved = len(own) + len(movable) - len(roster.waiting), deque(own), False
    for index, old in olds:
        candidates = [p for p, x in movable.items() if _ends_alike(x[None][0], old.name)]
        # Two models in one optimizer may share names, and a name may be the end of another.
        candidates.sort(key=lambda p: abs(len(movable[p][None][0]) - len(old.name)))
        at, _, due = remaining[0] if remaining else (None, None, old)
        is_due = at == index and _ends_alike(due.name, old.name) and not _difference(old, due)
        if candidates and not is_due:
            entries = movable.pop(p := candidates[0])
            then = entries.get(stored[index]["routing"], entries[None])
            # One that was unfrozen after an upgrade is under the current routing.
            options = [Entry.from_plain(x) for x in (then, entries[None])]
            new = next((x for x in options if not _difference(old, x)), options[0])
        elif remaining:
            at, p, new = remaining.popleft()
            moved |= at != index
        else:
            raise _refuse(f"it has {len(olds)} parameters, not {total}; only it has {old.name}")
        if difference := _difference(old, new):
            raise _refuse(difference)
        found[index]["params"].append(p)
        found[index]["plan"] += (new.plain(),)
    left = [entry.name for *_, entry in remaining]
    if left := left + [x[None][0] for p, x in movable.items() if p not in roster.seats]:
        raise _refuse(f"it has {len(olds)} parameters, not {total}, and lacks {left[0]}")
    if moved or len(stored) != len(groups):
        raise _other_sizes(stored, groups)
    return found


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _other_sizes(stored: list[Group], groups: list[Group]) -> ValueError:
    return _refuse(f"its groups hold {_sizes(stored)} parameters, not {_sizes(groups)}")


def check_tensors(name: str, found: Mapping[str, Any], expected: Mapping[str, Tensor]) -> None:
    for key, tensor in expected.items():
        if not isinstance(found.get(key), Tensor) or found[key].shape != tensor.shape:
            hint = ". Save shares of several processes with torch.distributed.checkpoint"
            is_share = TILES in found and key not in found
            raise _refuse(f"{name} needs {key} of shape {list(tensor.shape)}{hint * is_share}")


def _from_nequip(saved: Saved, groups: list[Group]) -> Saved:
    """The state of NequIP's `MuonWithAuxAdam` in our format. Its groups stand for a plan."""
    stored = saved.get("param_groups") or [{}]
    if not all("use_muon" in group and "plan" not in group for group in stored):
        raise _refuse("it comes from another kind of optimizer")
    if _sizes(stored) != _sizes(groups):
        raise _other_sizes(stored, groups)
    converted = []
    for index, (old, new) in enumerate(zip(stored, groups, strict=True)):
        if old["use_muon"] != new["use_muon"]:
            raise _refuse(f"group {index} had use_muon={old['use_muon']}")
        reshaping = {
            k: [slice_pair(e) for e in x] for k, x in old.get("e3nn_reshaping", {}).items()
        }
        if reshaping != new.get("e3nn_reshaping", {}):
            raise _refuse(f"group {index} had other blocks in e3nn_reshaping")
        options = {key: value for key, value in old.items() if key != "e3nn_reshaping"}
        options |= {} if old["use_muon"] else {"lr_ratio": 1.0}  # its rate is its own
        converted.append(plain(options) | RECORD | {"plan": new["plan"]})
    state = {
        index: {key: torch.as_tensor(value) for key, value in values.items()}
        for index, values in saved["state"].items()
    }
    return {"state": state, "param_groups": converted}
