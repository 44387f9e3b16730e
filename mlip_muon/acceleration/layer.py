"""What a stand-in for one of another package's layers is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mlip_muon.acceleration.features import Features, flat


class Unsupported(Exception):
    """A layer stays as it is. The message says why."""


def is_a(module: Any, package: str, *names: str) -> bool:
    """Not a subclass, which may compute anything. A packaged NequIP brings its own classes."""
    return type(module).__name__ in names and package in type(module).__module__.split(".")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Layer:
    """What was read from a module. It holds no weight: a call takes them from the module."""

    kind: str  # for the summary, in the plural
    package = "e3nn"
    classes: tuple[str, ...]
    reads_buffers = False  # a state dict can change those

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        raise NotImplementedError

    __call__: Callable[..., Any]


def drawn(dtype: torch.dtype, *shape: int) -> Tensor:
    """The user's random numbers are left alone."""
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def require_same(ours: Features | Tensor, theirs: Tensor) -> None:
    """Another version of a package may mean something else by the same attributes."""
    ours = flat(ours)
    is_same = ours.shape == theirs.shape and not (ours - theirs).norm() > 1e-4 * theirs.norm()
    require(is_same, "it does not compute what its description says")


def twin(module: nn.Module, **children: Callable[..., Any]) -> Any:
    """A module that shares everything with this one, but for these children."""
    copy = object.__new__(type(module))
    copy.__dict__.update(module.__dict__, _modules=module._modules | children)
    return copy
