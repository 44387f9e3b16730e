"""Check the options of a parameter group."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.buckets import SCALES
from mlip_muon.optim.newton_schulz import COEFFICIENTS, PRECISIONS

# Keys that describe a group, or that torch's schedulers keep in it.
BOOKKEEPING = {
    *("params", "param_names", "plan", "rule", "use_muon", "e3nn_reshaping", "name"),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
}


def plain(value: Any) -> Any:
    """Built-in types in place of OmegaConf's or NumPy's, which `weights_only=True` refuses."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(plain(item) for item in value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else value


def _number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _fraction(value: Any) -> bool:
    return _number(value) and 0 <= value < 1


def _numbers(value: Any, count: int, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, tuple | list) and len(value) == count and all(map(check, value))


def _coefficients(value: Any) -> bool:
    if isinstance(value, str):
        return value in COEFFICIENTS
    rows = isinstance(value, tuple | list) and value and all(_numbers(v, 3, _number) for v in value)
    return bool(rows) or _numbers(value, 3, _number)


Check = tuple[Callable[[Any], bool], str]


def _one_of(names: Collection[str]) -> Check:
    return lambda v: isinstance(v, str) and v in names, f"one of {', '.join(names)}"


_SIZE: Check = (lambda v: _number(v) and v >= 0, "a finite number, 0 or more")
_FRACTION: Check = (_fraction, "at least 0 and below 1")
_FLAG: Check = (lambda v: isinstance(v, bool), "True or False")
_COUNT: Check = (lambda v: type(v) is int and v >= 1, "a whole number, 1 or more")
_CHECKS: dict[str, Check] = {
    "lr": _SIZE,
    "lr_ratio": _SIZE,
    "anneal": _SIZE,
    "weight_decay": _SIZE,
    "eps": (lambda v: _number(v) and v > 0, "a finite number above 0"),
    "momentum": _FRACTION,
    "dampening": (lambda v: _number(v) and 0 <= v <= 1, "from 0 to 1"),
    "momentum_warmup": _SIZE,
    "beta2": _FRACTION,
    "power": (lambda v: _number(v) and 0 < v <= 1, "above 0 and at most 1"),
    "betas": (lambda v: _numbers(v, 2, _fraction), "two numbers, each at least 0 and below 1"),
    "nesterov": _FLAG,
    "average": _FLAG,
    "amsgrad": _FLAG,
    "orthogonalize": _FLAG,
    "ns_steps": (lambda v: type(v) is int and 1 <= v <= 100, "a whole number from 1 to 100"),
    "refresh": _COUNT,
    "max_side": _COUNT,
    "coefficients": (_coefficients, f"{', '.join(COEFFICIENTS)}, (a, b, c) or a list of such"),
    "precision": _one_of(PRECISIONS),
    "scale": _one_of(SCALES),
}


def check_value(key: str, value: Any, where: str) -> None:
    accepts, expected = _CHECKS[key]
    is_rate = key == "lr" and isinstance(value, Tensor) and value.ndim == 0
    if not accepts(value.item() if is_rate else value):
        raise ValueError(f"{key} of {where} is {value!r}. It must be {expected}.")


def check_options(options: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key, value in options.items():
        if key in known:
            check_value(key, value, where)
        elif key not in BOOKKEEPING:
            near = get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Its options are {', '.join(known)}."
            raise ValueError(f"{key!r} is not an option of {where}. {hint}")
    if options.get("dampening") and options.get("average"):
        raise ValueError(f"dampening of {where} applies to a classical sum. Set average=False.")
