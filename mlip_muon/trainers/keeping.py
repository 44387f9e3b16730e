"""What the trainers share in going on from a trained model, and in offering `keep`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mlip_muon.sensitivity.memory import Memory, remember
from mlip_muon.sensitivity.probes import Forces
from mlip_muon.trainers.processes import once


def start_options(is_trained: bool) -> dict[str, Any]:
    """What an adapter tells `Auto` of the weights that it starts from."""
    return {"pretrained": True} if is_trained else {}


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Only in training mode do these models keep the graph of their forces."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def remember_once(
    model: nn.Module, forces: Forces, elements: Iterable[int] | None = None
) -> Memory:
    """One memory for all processes. With one each, their weights would move apart.

    `model` is the one inside `DistributedDataParallel`, since only the first process calls it.
    """

    def measure() -> dict[str, Any]:
        state = remember(model, forces, elements=elements).state
        return {key: x.cpu() if isinstance(x, Tensor) else x for key, x in state.items()}

    return Memory(model, forces, once(measure))


def drift_line(keep: Any) -> str:
    return f"drift of the remembered forces: {keep.drift():.4f} eV/Å"
