"""Dictionaries that report edits, so that a step need not look for any."""

from collections.abc import Callable, MutableMapping
from typing import Any
from weakref import WeakMethod


class Watched(dict[Any, Any]):
    """`listener(self, key, value)` hears of a new value before it is stored, and may refuse it.

    It hears of a removal with the key None. A copy or a pickle is a plain `dict`.
    """

    def __init__(self, items: Any, listener: Callable[[Any, Any, Any], None]) -> None:
        super().__init__(items)
        self.listener = WeakMethod(listener)  # a cycle would hold on to the GPU's memory

    def __setitem__(self, key: Any, value: Any) -> None:
        if (key not in self or self[key] is not value) and (listener := self.listener()):
            listener(self, key, value)
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        if listener := self.listener():
            listener(self, None, None)
        super().__delitem__(key)

    # Those of `dict` would pass by the two above.
    update: Any = MutableMapping.update
    popitem: Any = MutableMapping.popitem
    clear: Any = MutableMapping.clear

    def pop(self, key: Any, *default: Any) -> Any:
        value = dict(self).pop(key, *default)
        if key in self:
            del self[key]
        return value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self[key] = self.get(key, default)
        return self[key]

    def __ior__(self, other: Any) -> "Watched":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class WatchedState(Watched):
    """As torch's `defaultdict`, in which a parameter's empty state appears when it is asked for."""

    def __missing__(self, key: Any) -> Any:
        listener = self.listener()
        return dict.setdefault(self, key, Watched((), listener) if listener else {})
