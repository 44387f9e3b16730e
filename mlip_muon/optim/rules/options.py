"""How an option is declared and checked."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Range(NamedTuple):
    accepts: Callable[[Any], bool]
    description: str


def is_number(value: Any) -> bool:
    is_real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    return is_real and math.isfinite(value)


def are(value: Any, count: int, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, tuple | list) and len(value) == count and all(map(accepts, value))


def one_of(names: Collection[str]) -> Range:
    return Range(lambda v: isinstance(v, str) and v in names, f"one of {', '.join(names)}")


SIZE = Range(lambda v: is_number(v) and v >= 0, "a finite number, 0 or more")
POSITIVE = Range(lambda v: is_number(v) and v > 0, "a finite number above 0")
FRACTION = Range(lambda v: is_number(v) and 0 <= v < 1, "at least 0 and below 1")
SHARE = Range(lambda v: is_number(v) and 0 <= v <= 1, "from 0 to 1")
FLAG = Range(lambda v: isinstance(v, bool), "True or False")
COUNT = Range(lambda v: type(v) is int and v >= 1, "a whole number, 1 or more")


class Option(NamedTuple):
    """A `scheduled` option may change at every step, so a rule gets it as a scalar tensor.

    One `on_host` may too, but stays a number, so its rule cannot be compiled.
    """

    range: Range
    scheduled: bool
    on_host: bool

    def check(self, key: str, value: Any, where: str, *, read: bool = True) -> None:
        """Without `read`, a tensor's value is left on its device, and the step checks it there."""
        if self.scheduled and isinstance(value, Tensor) and value.ndim == 0:
            if not read:
                return
            value = value.item()
        if not self.range.accepts(value):
            raise ValueError(f"{key} of {where} is {value!r}. It must be {self.range.description}.")


def option(default: Any, range: Range, scheduled: bool = False, on_host: bool = False) -> Any:
    return field(default=default, metadata={"option": Option(range, scheduled, on_host)})


def rate(default: float) -> Any:
    return option(default, SIZE, scheduled=True)


@dataclass(frozen=True)
class Options:
    """The base of a rule's options.

    The stepper applies `lr`, `lr_ratio`, `anneal` and `weight_decay`, so a rule only declares them.
    """

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        return {x.name: x.metadata["option"] for x in fields(cls)}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return vars(cls())

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{key: values[key] for key in cls.declared()})

    def conflict(self) -> tuple[str, str] | None:
        """An option that does not go with the others, and what to say of it."""
        return None


def plain(value: Any) -> Any:
    """Built-in types in place of OmegaConf's or NumPy's, which `weights_only=True` refuses."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(plain(item) for item in value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value
