"""Before format 6, a frozen parameter was in no group.

If it was thawed where no group was of its kind, it joined the end of another as a guest, with
options of its own.
"""

from typing import Any

from torch import Tensor

from mlip_muon.optim.groups.options import BOOKKEEPING
from mlip_muon.optim.groups.split import Group
from mlip_muon.optim.structure.plan import Entry

FROM_THE_HOST = ("lr", "pretrained", "typical_size")


def without_guests(stored: list[Group]) -> list[Group]:
    """Each moves to a group with its options. If there is none, one is added."""
    groups, guests = [dict(group) for group in stored], []
    for host in groups:
        own = host.pop("guests", ())
        first = len(host["params"]) - len(own)
        guests += [
            (host, *x) for x in zip(host["params"][first:], host["plan"][first:], own, strict=True)
        ]
        host |= {"params": host["params"][:first], "plan": host["plan"][:first]}
    for host, key, fields, options in guests:
        if (group := _group_with(options, host, groups)) is None:
            group = {k: x for k, x in host.items() if k in BOOKKEEPING or k in FROM_THE_HOST}
            groups.append(group := group | dict(options) | {"params": [], "plan": ()})
        _join(group, key, fields)
    return groups


def take_in_frozen(
    groups: list[Group], places: Any, waiting: Any, entries: Any
) -> dict[Tensor, str]:
    """From a pickle's record of them. It gives the names of all that began frozen."""
    for p in waiting:
        index, _, options, _ = places[p]
        if group := _group_with(options, groups[index], groups) if options else groups[index]:
            _join(group, p, entries[p][None])
    return {p: Entry.from_plain(entries[p][None]).name for p in places}


def _group_with(options: Any, host: Group, groups: list[Group]) -> Group | None:
    wanted = {key: x for key, x in options if key != "use_muon"} | {"lr": host["lr"]}
    fitting = (x for x in groups if wanted.items() <= ({"lr_ratio": 1.0} | x).items())
    return next(fitting, None)


def _join(group: Group, key: Any, fields: Any) -> None:
    entry = Entry.from_plain(fields)
    rule = "entrywise" if group["rule"] == "auto" and not entry.blocks else group["rule"]
    group["params"] = [*group["params"], key]
    group["plan"] = (*group["plan"], entry._replace(rule=rule).plain())
