"""Decide whether a saved state belongs to an optimizer."""

from typing import Any

import torch
from torch import Tensor

from mlip_muon.errors import check_format
from mlip_muon.optim.blocks import slice_pair
from mlip_muon.optim.groups import UNNAMED, Group
from mlip_muon.optim.options import plain
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import Rule

FORMAT = 3


def _refuse(difference: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit: {difference}. Nothing was loaded. Build the "
        "optimizer as it was when the state was saved, or load the weights alone."
    )


def _same_name(a: str, b: str) -> bool:
    """A container such as `ModuleDict` only adds a prefix."""
    unnamed = a.startswith(UNNAMED) or b.startswith(UNNAMED)
    return unnamed or f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")


def upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """The state in the current format. Options that it predates get the values it ran with."""
    check_format("The optimizer state", saved["mlip_muon"]["format"], FORMAT)
    added = {"power": 0.5, "momentum_warmup": 0.0}  # in format 2
    groups = [added | x if x["rule"] == "soap" else x for x in saved["param_groups"]]
    if any(x["rule"] == "soap" for x in groups):
        groups = [{"anneal": 0.0} | x for x in groups]  # in format 3
    return saved | {"param_groups": groups}


def check_plan(saved: dict[str, Any], groups: list[Group]) -> None:
    stored = [Entry.from_plain(e) for group in saved["param_groups"] for e in group["plan"]]
    own = [Entry.from_plain(e) for group in groups for e in group["plan"]]
    by_name = {entry.name: entry for entry in stored}
    for new in own:  # a changed rule also changes the order, so look for one by name first
        old = by_name.get(new.name)
        if old and old.rule != new.rule:
            raise _refuse(f"{new.name} was under {old.rule} and is under {new.rule}")
    for old, new in zip(stored, own, strict=False):
        if not _same_name(old.name, new.name):
            raise _refuse(f"it has {old.name} where the optimizer has {new.name}")
        if old.shape != new.shape:
            raise _refuse(f"{new.name} had shape {list(old.shape)} and has {list(new.shape)}")
        if old.rule != new.rule:
            raise _refuse(f"{new.name} was under {old.rule} and is under {new.rule}")
        if old.blocks != new.blocks:
            before, now = old.describe_blocks(), new.describe_blocks()
            now = now if now != before else "the same sizes in other places"
            raise _refuse(f"{new.name} had the blocks {before} and has {now}")
    if len(stored) != len(own):
        extra = max(stored, own, key=len)[min(len(stored), len(own))].name
        raise _refuse(f"it has {len(stored)} parameters, not {len(own)}; only one side has {extra}")
    _check_sizes(saved["param_groups"], groups)


def _check_sizes(stored: list[Group], groups: list[Group]) -> None:
    before, now = ([len(group["params"]) for group in side] for side in (stored, groups))
    if before != now:
        raise _refuse(f"its groups hold {before} parameters, not {now}")


def check_tensors(rule: Rule, state: dict[Tensor, dict[str, Any]]) -> None:
    for p, entry, expected in zip(rule.params, rule.entries, rule.state, strict=True):
        for key, tensor in expected.items() if p in state else ():
            found = state[p].get(key)
            if not isinstance(found, Tensor) or found.shape != tensor.shape:
                raise _refuse(f"{entry.name} needs {key} of shape {list(tensor.shape)}")


def from_nequip(saved: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """The state of NequIP's `MuonWithAuxAdam` in our format. Its groups stand for a plan."""
    stored = saved.get("param_groups") or [{}]
    if not all("use_muon" in group and "plan" not in group for group in stored):
        raise _refuse("it comes from another kind of optimizer")
    _check_sizes(stored, groups)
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
        converted.append(plain(options) | {"plan": new["plan"]})
    state = {
        index: {key: torch.as_tensor(value) for key, value in values.items()}
        for index, values in saved["state"].items()
    }
    counts = {"format": FORMAT, "calls": 0, "skipped": 0}
    return {"state": state, "param_groups": converted, "mlip_muon": counts}
