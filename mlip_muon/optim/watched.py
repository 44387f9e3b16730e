"""Dictionaries that report edits, so that a step need not look for any."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod


class Watched(dict[Any, Any]):
    """`listener(self, key, value)` hears of a new value before it is stored, and may refuse it.

    It hears of a removal with the key None. A copy or a pickle is a plain `dict`.
    """

    def __init__(self, items: Any, listener: Callable[[Any, Any, Any], None]) -> None:
        super().__init__(items)
        self._listener = WeakMethod(listener)  # a cycle would hold on to the GPU's memory

    def reports_to(self, listener: Callable[[Any, Any, Any], None]) -> bool:
        return self._listener() == listener

    def _report(self, key: Any = None, value: Any = None) -> None:
        if listener := self._listener():
            listener(self, key, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            self._report(key, value)
            super().__setitem__(key, value)

    def update(self, *others: Any, **more: Any) -> None:
        for key, value in dict(*others, **more).items():
            self[key] = value

    def __ior__(self, other: Any) -> "Watched":  # type: ignore[override, misc]
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __delitem__(self, key: Any) -> None:
        self._report()
        super().__delitem__(key)

    def pop(self, *arguments: Any) -> Any:
        self._report()
        return super().pop(*arguments)

    def popitem(self) -> tuple[Any, Any]:
        self._report()
        return super().popitem()

    def clear(self) -> None:
        self._report()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class WatchedState(Watched):
    """As torch's `defaultdict`, in which a parameter's empty state appears when it is asked for."""

    def __missing__(self, key: Any) -> Any:
        listener = self._listener()
        return dict.setdefault(self, key, Watched((), listener) if listener else {})
