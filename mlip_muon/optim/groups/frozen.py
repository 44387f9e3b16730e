"""The parameters whose place in the groups is not settled when the optimizer is made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from mlip_muon.optim.groups.options import FROM_THE_GROUP, OWN_OPTIONS, Defaults
from mlip_muon.optim.groups.split import Group, Note, check_supported
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.routing import Route, materialized


@dataclass
class Frozen:
    """A frozen or lazy parameter waits outside the groups, and joins one when it can train.

    Schedulers count the groups, so none is added for it. Where none is of its kind, it joins the
    end of another, with options of its own and a fixed share of that group's rate. All fields are
    of built-in types, to pickle.

    Attributes:
        places: Of each that began so: its group, its index there, any options of its own, and
            its warning.
        waiting: Those of them that are in no group.
        entries: Of those, and of what routings treat differently: the plain entry under each
            routing. None stands for the current one.
    """

    places: dict[Tensor, tuple[int, int, Any, str]] = field(default_factory=dict)
    waiting: list[Tensor] = field(default_factory=list)
    entries: dict[Tensor, dict[int | None, Any]] = field(default_factory=dict)

    def add(
        self, notes: Sequence[Note], groups: list[Group], index: int, defaults: Defaults
    ) -> None:
        """The notes that came with group `index`."""
        group, held = groups[index], {p for x in groups for p in x["params"]}
        own = set(group["params"])
        for p, place, options, entries, warning, _ in notes:
            if p in own and len(entries) > 1:
                self.entries[p] = dict(entries)
            elif p not in held and p not in self.places:
                self.entries[p] = dict(entries)
                options = options and _own_options(options, group, defaults, entries[0][1][0])
                self.places[p] = index, place, options, warning
                self.waiting.append(p)

    def admit(self, groups: list[Group], defaults: Defaults) -> None:
        """Put those that can now train into their groups."""
        for p in [p for p in self.waiting if p.requires_grad and not is_lazy(p)]:
            index, place, options, warning = self.places[p]
            group, entry = groups[index], materialized(Entry.from_plain(self.entries[p][None]), p)
            check_supported(entry.name, p, may_be_sharded=True)  # the engine decides that
            self.entries[p][None] = Route(p, entry, (), warning).check().plain()
            at = len(group["params"])
            if options is None:
                ahead = [self.places[other] for other in self.waiting]
                absent = sum(x[0] == index and x[1] < place and x[2] is None for x in ahead)
                at = min(place - absent, at - len(group[OWN_OPTIONS]))
            else:
                group[OWN_OPTIONS] = (*group[OWN_OPTIONS], options)
            group["params"] = [*group["params"][:at], p, *group["params"][at:]]
            fields = self.entry(p, None, group, defaults).plain()
            group["plan"] = (*group["plan"][:at], fields, *group["plan"][at:])
            self.waiting = [other for other in self.waiting if other is not p]

    def entry(self, p: Tensor, routing: int | None, group: Group, defaults: Defaults) -> Entry:
        """Under that routing, with the rule that it has in that group."""
        fields = self.entries[p].get(routing, self.entries[p][None])
        options = self.places[p][2] if p in self.places else None
        return Entry.from_plain(defaults.labelled(fields, dict(options) if options else group))

    def release(self, p: Tensor, groups: list[Group]) -> None:
        """Forget one that began frozen, since the user gives it a group of its own."""
        del self.places[p], self.entries[p]
        self.waiting = [other for other in self.waiting if other is not p]
        for group in groups:
            kept = [k for k, held in enumerate(group["params"]) if held is not p]
            if len(kept) < len(group["params"]):
                first = len(group["params"]) - len(own := group[OWN_OPTIONS])
                group[OWN_OPTIONS] = tuple(own[k - first] for k in kept if k >= first)
                group["params"] = [group["params"][k] for k in kept]
                group["plan"] = tuple(group["plan"][k] for k in kept)


def _own_options(given: Group, group: Group, defaults: Defaults, name: str) -> Any:
    own = defaults.complete(given, name)
    values = defaults.values(defaults.rule_of(own, name), own, name)
    share = float(values["lr"] / group["lr"]) if group["lr"] else 1.0
    values = {key: x for key, x in values.items() if key not in FROM_THE_GROUP}
    values |= {"lr_ratio": share * values.get("lr_ratio", 1.0), "rule": own["rule"]}
    return tuple((values | {"use_muon": own["use_muon"]}).items())
