"""What a group tells the optimizer besides its plan: other routings, and frozen parameters."""

from typing import Any, NamedTuple

from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.routing import Route

Group = dict[str, Any]


class Note(NamedTuple):
    """Of one parameter.

    Attributes:
        place: Its index in its group, once all are unfrozen.
        guest: If it is frozen and no group is of its kind, the options that one would have had.
    """

    route: Route
    place: int
    guest: Group | None

    def plain(self, index: int | None) -> tuple[Any, ...]:
        """Built-in types, since the group may be given to another optimizer, and saved with it.

        A parameter that is in the group is known by its `index` there.
        """
        routes = [
            (x.entry.plain(), tuple((k, entry.plain()) for k, entry in x.earlier), x.warning)
            for x in (self.route, self.route.whole or self.route)
        ]
        return self.route.parameter if index is None else index, self.place, self.guest, *routes


def without_notes(given: Group, whole: bool) -> tuple[Group, list[Note]]:
    """The group and its notes. With `whole`, its plan gets every block that they know."""
    group, notes = {key: x for key, x in given.items() if key != "notes"}, []
    plan = list(group["plan"])
    for which, place, guest, *routes in given.get("notes", ()):
        entry, earlier, warning = routes[whole]
        p = group["params"][which] if isinstance(which, int) else which
        older = tuple((version, Entry.from_plain(x)) for version, x in earlier)
        notes.append(Note(Route(p, Entry.from_plain(entry), older, warning), place, guest))
        if isinstance(which, int):
            plan[which] = notes[-1].route.check().plain()
    return group | {"plan": tuple(plan)}, notes
