"""Give a model a subclass of its own class, which is left behind when the model is saved."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import nn

from mlip_muon.acceleration.packages import package_of
from mlip_muon.acceleration.stand_ins import Hooked, StandIns
from mlip_muon.errors import InputError
from mlip_muon.kernels.operator import TYPES

T = TypeVar("T")


def accelerate(model: T, *, quiet: bool = False) -> T:
    """Run a NequIP, MACE or SevenNet model on fused kernels while it is on a CPU.

    Args:
        model: The model, any module that holds it, or its package's ASE calculator. It is changed
            in place and returned. Its parameters and its state dict stay as they are.
        quiet: Print no summary of the layers that were taken, and of those that were not.
    """
    holders: list[Any] = [model]
    if not isinstance(model, nn.Module):  # MACE's calculator has a list
        holders = [*getattr(model, "models", ()), getattr(model, "model", None)]
    roots = [x for holder in holders if isinstance(holder, nn.Module) for x in _roots(holder)]
    if not roots:
        raise InputError(
            f"this {type(model).__name__} holds no NequIP, MACE or SevenNet network that can be "
            "accelerated. A compiled, scripted or exported one cannot: load its checkpoint."
        )
    for root in roots:
        root.__class__ = _subclass(_own_class(root))
        lines = _summary(root)  # which also builds the kernels
        if not quiet:
            print("mlip-muon: " + "\n  ".join(lines), file=sys.stderr)
    return model


def accelerate_on_cpu(model: nn.Module, quiet: bool) -> None:
    """For a trainer, whose model may be of any kind and on any device."""
    if any(map(_cpu_dtype, _roots(model))):
        accelerate(model, quiet=quiet)


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    """For the calls inside, if it is a model that can be. Their derivatives may be taken later."""
    classes = {root: type(root) for root in _roots(model)}
    try:
        for root in classes:
            root.__class__ = _subclass(_own_class(root))
        yield
    finally:
        for root, cls in classes.items():
            root.__class__ = cls


def _roots(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, torch.jit.ScriptModule):
        return []
    return [model] if package_of(model) else [x for part in model.children() for x in _roots(part)]


def _own_class(model: nn.Module) -> Any:
    return vars(type(model)).get("_own_class", type(model))


def _cpu_dtype(model: nn.Module) -> torch.dtype | None:
    """Of its largest layers: a float32 model may have its shifts and its basis in float64."""
    largest = max(model.parameters(), key=torch.numel)
    return largest.dtype if largest.is_cpu and largest.dtype in TYPES else None


def _twin(model: nn.Module, stand_ins: StandIns, call: dict[str, Any]) -> nn.Module | None:
    package = package_of(model)
    bare = object.__new__(_own_class(model))  # the model's own hooks have run by now
    bare.__dict__.update(vars(model), _forward_hooks={}, _forward_pre_hooks={}, _backward_hooks={})
    with suppress(Hooked):
        return package and package(bare, stand_ins, call)
    return None


def _summary(model: nn.Module) -> list[str]:
    if not (dtype := _cpu_dtype(model)):
        return ["the model runs its own code, until it is on a CPU in float32 or float64."]
    if _twin(model, stand_ins := StandIns(dtype), {}) is None:
        return ["the model runs its own code, while one of its layers has a hook."]
    counts = ", ".join(f"{kind} {count}" for kind, count in stand_ins.taken.items())
    names: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if module in stand_ins.left:
            names.setdefault(stand_ins.left[module], []).append(name)
    left = [f"left as it is: {', '.join(its)}; {reason}" for reason, its in names.items()]
    return [f"accelerated on the CPU: {counts or 'nothing'}.", *left]


def _needs_own_code() -> bool:
    """An export must run without this package, and the kernels have no rule for `torch.func`."""
    return (
        torch.jit.is_tracing()
        or getattr(torch.compiler, "is_exporting", bool)()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
    )


@cache
def _subclass(cls: type[nn.Module]) -> type[nn.Module]:
    names = list(inspect.signature(cls.forward).parameters)[1:]

    @torch.compiler.disable  # Dynamo cannot differentiate twice; `make_fx` traces through this
    @wraps(cls.forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        twin = None
        if (dtype := _cpu_dtype(self)) and not _needs_own_code():
            twin = _twin(
                self, StandIns(dtype), dict(zip(names, arguments, strict=False)) | keywords
            )
        return cls.forward(self if twin is None else twin, *arguments, **keywords)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (cls,), self.__getstate__()

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "__prepare_scriptable__": lambda self: copy.copy(self),  # which goes through `reduce`
        "__module__": cls.__module__,
        "_own_class": cls,
    }
    return type(cls.__name__, (cls,), members)
