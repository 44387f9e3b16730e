"""The parameters whose place in the groups is not settled when the optimizer is made."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mlip_muon.optim.defaults import FROM_THE_HOST, Defaults
from mlip_muon.optim.groups import check_supported
from mlip_muon.optim.notes import Group, Note
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.routing import Route


@dataclass
class Roster:
    """A frozen parameter waits outside the groups, and joins one when it is unfrozen.

    Schedulers count the groups, so none is added for it. Where none is of its kind, it is the
    guest of another: it has options of its own, in `guests`, and a fixed share of that group's
    rate. Guests are the last of a group's parameters. All fields are of built-in types, to pickle.

    Attributes:
        seats: Of each that began frozen: its group, its place there, its options if it is a
            guest, and its warning.
        waiting: Those of them that are in no group.
        entries: Of those, and of what routings treat differently: the entry under each routing.
            None stands for the current one.
    """

    seats: dict[Tensor, tuple[int, int, Any, str]] = field(default_factory=dict)
    waiting: list[Tensor] = field(default_factory=list)
    entries: dict[Tensor, dict[int | None, Any]] = field(default_factory=dict)

    def enter(self, notes: list[Note], groups: list[Group], index: int, defaults: Defaults) -> None:
        """The notes that came with group `index`."""
        own, held = set(groups[index]["params"]), {p for group in groups for p in group["params"]}
        for note in notes:
            p = note.route.parameter
            if note.route.earlier if p in own else p not in held and p not in self.seats:
                self._enter(note, index, groups[index], p in own, defaults)

    def _enter(
        self, note: Note, index: int, group: Group, is_seated: bool, defaults: Defaults
    ) -> None:
        p, entry, earlier, warning, _ = note.route

        def named(entry: Entry) -> Any:
            return defaults.labelled(entry.plain(), {"use_muon": bool(entry.blocks)})

        self.entries[p] = {version: named(x) for version, x in ((None, entry), *earlier)}
        if is_seated:
            return
        guest, own = None, group
        if note.guest is not None:
            own = defaults.complete(note.guest, entry.name)
            values = defaults.values(defaults.rule_of(own, entry.name), own, "")
            share = float(values["lr"] / group["lr"]) if group["lr"] else 1.0
            values = {key: x for key, x in values.items() if key not in FROM_THE_HOST}
            values |= {"lr_ratio": share * values.get("lr_ratio", 1.0), "rule": own["rule"]}
            guest = tuple((values | {"use_muon": own["use_muon"]}).items())
        self.entries[p][None] = defaults.labelled(entry.plain(), own)
        self.seats[p] = index, note.place, guest, warning
        self.waiting.append(p)

    def admit(self, groups: list[Group]) -> None:
        """Seat those that have been unfrozen."""
        for p in [p for p in self.waiting if p.requires_grad]:
            index, place, guest, warning = self.seats[p]
            group, fields = groups[index], self.entries[p][None]
            check_supported(fields[0], p, may_be_sharded=True)  # the engine decides that
            Route(p, Entry.from_plain(fields), (), warning).check()
            hosts = len(group["params"]) - len(group["guests"])
            if guest is None:
                ahead = [self.seats[other] for other in self.waiting]
                absent = sum(x[0] == index and x[1] < place and x[2] is None for x in ahead)
                at = min(place - absent, hosts)
            else:
                at, group["guests"] = len(group["params"]), (*group["guests"], guest)
            group["params"] = [*group["params"][:at], p, *group["params"][at:]]
            group["plan"] = (*group["plan"][:at], fields, *group["plan"][at:])
            self.waiting = [other for other in self.waiting if other is not p]

    def release(self, p: Tensor, groups: list[Group]) -> None:
        """Forget one that began frozen, since the user gives it a group of its own."""
        del self.seats[p], self.entries[p]
        self.waiting = [other for other in self.waiting if other is not p]
        for group in groups:
            kept = [k for k, held in enumerate(group["params"]) if held is not p]
            if len(kept) < len(group["params"]):
                hosts = len(group["params"]) - len(group["guests"])
                group["guests"] = tuple(group["guests"][k - hosts] for k in kept if k >= hosts)
                group["params"] = [group["params"][k] for k in kept]
                group["plan"] = tuple(group["plan"][k] for k in kept)
