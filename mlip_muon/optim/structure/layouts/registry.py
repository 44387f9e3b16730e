"""Which function describes which class of module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from mlip_muon.optim.structure.blocks import Block, from_slices
from mlip_muon.optim.structure.parameters import names_match, type_name, type_names

# The version of the default plan and groups. A state of an older one goes on with its own.
ROUTING = 5


class Layout(NamedTuple):
    """What one parameter is.

    Attributes:
        reason: Its description in the plan.
        blocks: Its matrices, which must cover it. With none it goes to AdamW.
        on_request: Whether it stays on AdamW until `include` selects it.
        decay: Whether weight decay applies to it.
    """

    reason: str
    blocks: Sequence[Block] = ()
    on_request: bool = False
    decay: bool = True


class Embedding(Layout):
    """A table with one row for each element. A matrix that is tied to one is an embedding too."""


class PerElement(Layout):
    """Weights that are no linear map, stored (element, ...). Blocks serve `Auto` alone."""


LayoutFunction = Callable[[Any], Mapping[str, Layout]]
_REGISTRY: list[tuple[str, LayoutFunction]] = []  # by the name of a class

CONTRACTION = PerElement("contraction weights, no linear map")
BIAS = Layout("bias", decay=False)
NORM = Layout("normalisation gain or bias", decay=False)
RESCALE = Layout("per-element shift or scale", decay=False)
BASIS = Layout("frequencies of a basis", decay=False)


def register_layout(cls: type | str, function: LayoutFunction) -> None:
    """Describe the parameters of a module class and its subclasses.

    `function(module)` maps names of parameters within the module to their `Layout`. The class may
    be given by its dotted name. A later registration takes the place of an earlier one.
    """
    _REGISTRY.insert(0, (type_name(cls), function))


def layouts_of(module: nn.Module) -> Mapping[str, Layout]:
    for actual in type_names(module):
        for wanted, function in _REGISTRY:
            if names_match(wanted, actual):
                return function(module)
    if hasattr(module, "weight_index_slices"):
        blocks = from_slices(module.weight_index_slices)  # type: ignore[arg-type]
        return {"weight": Layout("states its own blocks", blocks), "bias": BIAS}
    return {}


def layout_of(*classes: str) -> Callable[[LayoutFunction], LayoutFunction]:
    def register(function: LayoutFunction) -> LayoutFunction:
        _REGISTRY[:0] = [(cls, function) for cls in classes]
        return function

    return register


def no_matrices(layout: Layout, *classes: str) -> None:
    layout_of(*classes)(lambda module: {name: layout for name, _ in module.named_parameters()})
