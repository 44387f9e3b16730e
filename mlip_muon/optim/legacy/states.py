"""Bring a state of an older format, or of NequIP's optimizer, to the current format."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from mlip_muon.errors import check_format
from mlip_muon.optim.groups.loading import Saved, other_sizes, refusal
from mlip_muon.optim.groups.options import FORMAT, RECORD
from mlip_muon.optim.groups.split import Group
from mlip_muon.optim.legacy.frozen import take_in_frozen, without_guests
from mlip_muon.optim.legacy.plans import keyed_by_plan
from mlip_muon.optim.legacy.recipes import under_todays_recipe
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.stepping.batches import TILES
from mlip_muon.optim.stepping.schedule import next_rate
from mlip_muon.optim.structure.blocks import slice_pair
from mlip_muon.optim.structure.layouts.registry import ROUTING
from mlip_muon.optim.structure.plan import Entry


def upgraded(saved: Saved, groups: list[Group]) -> Saved:
    """The state in the current format. `groups` are the optimizer's own."""
    stored = saved.get("param_groups") or [{}]
    for holder in saved.get("mlip_muon", {}), *stored:
        check_format("The optimizer state", holder.get("format", 0), FORMAT)
    routings = [group["routing"] for group in stored if "routing" in group]
    if max(routings, default=0) > ROUTING:
        raise refusal("its plan is from a newer release. Upgrade mlip-muon")
    if min(routings, default=ROUTING) < ROUTING:
        stored = keyed_by_plan(stored)
    if not all("plan" in group for group in stored):
        return _from_nequip(saved, groups)
    if "format" not in stored[0]:
        counts = saved.get("mlip_muon") or _estimated_counts(saved)
        return saved | {"param_groups": _with_counters(stored, counts)}
    stored, state = _from_format_4(without_guests(stored), saved["state"])
    return saved | {"param_groups": stored, "state": state}


def _from_format_4(groups: list[Group], state: Mapping[Any, Any]) -> tuple[list[Group], Any]:
    """Since then, only the state of `Auto` has changed. From format 6 on, it has one recipe."""
    state = dict(state)
    groups = [{"pretrained": False} | x if x["rule"] == "auto" else x for x in groups]
    for group in (x for x in groups if x["format"] < 6 and x["rule"] == "auto"):
        for p, entry in zip(group["params"], group["plan"], strict=True):
            if state.get(p):
                own = _in_eigenbases(dict(state[p])) if group["format"] == 4 else state[p]
                state[p] = under_todays_recipe(own, Entry.from_plain(entry), group)
    groups = [{key: x for key, x in group.items() if key != "recipe"} for group in groups]
    return [group | {"format": FORMAT} for group in groups], state


def _in_eigenbases(own: dict[str, Any]) -> dict[str, Any]:
    """From format 5 on, `Auto` keeps its momentum and its covariances rotated."""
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
    return own


def _with_counters(groups: list[Group], counts: Mapping[str, Any]) -> list[Group]:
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


def _from_nequip(saved: Saved, groups: list[Group]) -> Saved:
    """The state of NequIP's `MuonWithAuxAdam` in our format. Its groups stand for a plan."""
    stored = saved.get("param_groups") or [{}]
    if not all("use_muon" in group and "plan" not in group for group in stored):
        raise refusal("it comes from another kind of optimizer")
    if why := other_sizes(stored, groups):
        raise refusal(why)
    converted = []
    for index, (old, new) in enumerate(zip(stored, groups, strict=True)):
        if old["use_muon"] != new["use_muon"]:
            raise refusal(f"group {index} had use_muon={old['use_muon']}")
        reshaping = {
            k: [slice_pair(e) for e in x] for k, x in old.get("e3nn_reshaping", {}).items()
        }
        if reshaping != new.get("e3nn_reshaping", {}):
            raise refusal(f"group {index} had other blocks in e3nn_reshaping")
        options = {key: value for key, value in old.items() if key != "e3nn_reshaping"}
        options |= {} if old["use_muon"] else {"lr_ratio": 1.0}  # its rate is its own
        converted.append(plain(options) | RECORD | {"plan": new["plan"]})
    state = {
        index: {key: torch.as_tensor(value) for key, value in values.items()}
        for index, values in saved["state"].items()
    }
    return {"state": state, "param_groups": converted}


def upgraded_pickle(state: Saved) -> Saved:
    """What `__getstate__` gave, in the current format."""
    groups = state["param_groups"]
    if "_calls" in state:  # before format 4
        counts = {"calls": state["_calls"], "skipped": state["_skipped"]}
        travel = getattr(state.get("_annealing"), "_travel", {})
        counts["travel"] = [travel.get(index, 0.0) for index in range(len(groups))]
        groups = _with_counters(groups, counts)
    added: Saved
    groups, added = without_guests(groups), {"_began_frozen": {}, "_waiting": []}
    if frozen := state.get("_frozen") or [*state.get("_roster", {}).values()]:
        added = {"_began_frozen": take_in_frozen(groups, *frozen), "_waiting": frozen[1]}
    groups, tensors = _from_format_4(groups, state["state"])
    return added | state | {"param_groups": groups, "state": tensors}
