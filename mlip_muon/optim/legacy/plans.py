"""Go on with the plan and the groups of a state that an older routing made.

A scheduler's state has a value for each of those groups, so their number must hold.
"""

import gc
import math
import re
from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from mlip_muon.optim.groups.loading import difference, ends_alike, refusal
from mlip_muon.optim.groups.options import BOOKKEEPING
from mlip_muon.optim.groups.split import UNNAMED, Group, as_group, entries_of
from mlip_muon.optim.structure.blocks import check_cover
from mlip_muon.optim.structure.plan import Entries, Entry


def adopted(stored: list[Group], groups: list[Group], frozen: Container[Tensor]) -> list[Group]:
    """The optimizer's groups, rearranged as the stored ones are.

    Those lack what was `frozen`. It joins the end of a group with its own options, or else none.
    """
    left = entries_of(*groups)
    owners = {p: index for index, group in enumerate(groups) for p in group["params"]}
    found: list[Entries] = [{} for _ in stored]
    successors: dict[int, int] = {}  # of the optimizer's groups, among the stored ones
    for index, group in enumerate(stored):
        for old in map(Entry.from_plain, group["plan"]):
            # Two models in one optimizer may share names, and a name may be the end of another.
            ranks = {
                p: (abs(len(x.name) - len(old.name)), p in frozen and len(stored) != len(groups))
                for p, x in left.items()
                if ends_alike(x.name, old.name)
            }
            if not ranks:
                raise refusal(f"only it has {old.name}")
            new = left.pop(p := min(ranks, key=ranks.__getitem__))
            _check(old, new)
            found[index][p] = old._replace(name=new.name)
            if (old.rule, old.decay) == (new.rule, new.decay):
                successors.setdefault(owners[p], index)
    for p, entry in left.items():
        if p not in frozen:
            raise refusal(f"it lacks {entry.name}")
        options = _options(groups[owners[p]])
        alike = [k for k in successors if _options(groups[k]) == options]
        if alike:
            found[successors[owners[p] if owners[p] in alike else alike[0]]][p] = entry
    bases = {index: groups[k] for k, index in successors.items()}
    return [{**bases.get(index, {}), **as_group(entries)} for index, entries in enumerate(found)]


def _check(old: Entry, new: Entry) -> None:
    """Its layout may have changed since, but not its shape, nor what the user selected."""
    if not (why := difference(old, new)):
        return
    layouts = {re.sub(", (not selected|selected|excluded)$", "", x.reason) for x in (old, new)}
    choices = {tuple(re.findall(", (selected|excluded)$", x.reason)) for x in (old, new)}
    if old.shape != new.shape or len(choices) > 1 or (len(layouts) == 1 and old.rule != new.rule):
        raise refusal(why)
    if old.blocks:
        check_cover(old.name, old.blocks, math.prod(old.shape))


def _options(group: Group) -> dict[str, Any]:
    return {key: x for key, x in group.items() if key == "rule" or key not in BOOKKEEPING}


def fit_schedulers(optimizer: Any, before: int) -> None:
    """Once it has another number of groups than when its schedulers were made.

    `LambdaLR` has a function for each group, which its state does not hold, and it raises if their
    number is off. An optimizer has no list of its schedulers, so they must be searched for.
    """
    places = [min(index, before - 1) for index in range(len(optimizer.param_groups))]
    for fields in (vars(x) for x in gc.get_objects() if issubclass(type(x), LRScheduler)):
        for key in "lr_lambdas", "base_lrs":
            if fields.get("optimizer") is optimizer and len(fields.get(key, ())) == before:
                fields[key] = [fields[key][index] for index in places]


def keyed_by_plan(stored: list[Group]) -> list[Group]:
    """`torch.distributed.checkpoint` puts the names of a new optimizer's groups into the stored."""
    keys = [key for group in stored for key in group["params"] if isinstance(key, str)]
    planned = [group for group in stored if "plan" in group]
    if not keys or not planned:
        return stored

    def key_of(name: str, group: Group) -> str:
        fitting = [key for key in keys if ends_alike(key, name)]
        return min(
            fitting or [name], key=lambda x: (x not in group["params"], abs(len(x) - len(name)))
        )

    found = []
    for group in planned:
        names = [Entry.from_plain(fields).name for fields in group["plan"]]
        is_named = not any(name.startswith(UNNAMED) for name in names)
        found.append(group | {"params": [key_of(x, group) for x in names]} if is_named else group)
    return found
