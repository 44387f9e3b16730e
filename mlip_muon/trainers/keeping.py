"""What the trainers share in offering `keep`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """Only then do these models keep the graph of their forces."""
    modes = [(module, module.training) for module in model.modules()]
    model.train()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def drift_line(keep: Any) -> str:
    return f"drift of the remembered forces: {keep.drift():.4f} eV/Å"
