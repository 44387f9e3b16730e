"""Make a plan from a model's structure."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mlip_muon.optim.structure.blocks import Block, check_cover, matrices
from mlip_muon.optim.structure.elements import elements_of
from mlip_muon.optim.structure.layouts.registry import (
    ROUTING,
    Embedding,
    Layout,
    PerElement,
    layouts_of,
)
from mlip_muon.optim.structure.parameters import named_parameters, type_names, walk
from mlip_muon.optim.structure.plan import Entry, Plan
from mlip_muon.optim.structure.selection import Selector, select

LARGE = 1024  # entries from which an unrecognised parameter draws a warning
LAZY = (-1,)  # the shape of a parameter that has none yet

_FATES = "goes to AdamW", "is updated entry by entry"

Selection = Iterable[Selector] | Selector | None


class Route(NamedTuple):
    """What is done with one parameter, which may be frozen."""

    parameter: Tensor
    entry: Entry
    earlier: tuple[tuple[int, Entry], ...] = ()  # under those older routings that differ
    warning: str = ""
    whole: "Route | None" = None  # under a rule that takes every block, not only the linear maps
    elements: tuple[int, ...] = ()  # the model's atomic numbers, if this has a matrix for each

    def check(self) -> Entry:
        """For a parameter that is about to be trained."""
        if self.entry.blocks and not is_lazy(self.parameter):
            check_cover(self.entry.name, self.entry.blocks, self.parameter.numel())
        if self.warning:
            warnings.warn(self.warning, stacklevel=4)
        return self.entry


def make_plan(
    model: nn.Module,
    *,
    include: Selection = None,
    exclude: Selection = None,
    only: Selection = None,
) -> Plan:
    """Say, for each trainable parameter, which rule updates it, in which blocks, and why.

    Hidden linear maps get the matrix rule. `include` adds to them, `only` takes their place, and
    `exclude` overrides both. Each is a list of regular expressions on names, module classes,
    parameters, `{"type": "ClassName"}` or `{"name": "full.name"}`.
    """
    routes = route(model, include, exclude, only)
    return Plan(tuple(x.check() for x in routes if x.parameter.requires_grad))


def route(
    model: nn.Module, include: Selection = None, exclude: Selection = None, only: Selection = None
) -> list[Route]:
    """Every parameter of the model, the frozen ones too."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Routing needs the model, a torch.nn.Module, not a {type(model).__name__}."
        )
    layouts, unknown = _collect(model, ROUTING)
    older = {version: _collect(model, version)[0] for version in range(1, ROUTING)}

    def frozen(p: Tensor) -> str | None:
        return None if p.requires_grad else "is frozen"

    def unfit(p: Tensor) -> str | None:
        layout = _without_vectors(layouts[p])
        return frozen(p) or (None if layout.blocks else f"is not a matrix ({layout.reason})")

    included = select(model, "include", include, unfit) | select(model, "only", only, unfit)
    excluded = select(model, "exclude", exclude, frozen)

    def entry(name: str, p: Tensor, layout: Layout, is_whole: bool) -> Entry:
        layout = _whole(layout, p) if is_whole else _without_vectors(layout)
        reason, blocks = layout.reason, tuple(layout.blocks)
        if p in excluded:
            reason, blocks = f"{reason}, excluded", ()
        elif blocks and p in included:
            reason = f"{reason}, selected"
        elif blocks and (layout.on_request or only is not None):
            reason, blocks = f"{reason}, not selected", ()
        rule = "muon" if blocks else "adamw"
        return Entry(name, tuple(p.shape), rule, layout.decay, reason, blocks)

    def one(name: str, p: Tensor, is_whole: bool) -> Route:
        if is_lazy(p):  # of its blocks, only the outputs are known
            reason, blocks, _, decay = layouts[p]
            kept = [x for x in blocks if p not in excluded and (is_whole or x.shape[2] > 1)]
            return Route(p, Entry(name, LAZY, "muon" if kept else "adamw", decay, reason, (*kept,)))
        now, warning = entry(name, p, layouts[p], is_whole), ""
        earlier = ((k, entry(name, p, then[p], is_whole)) for k, then in older.items())
        if p in unknown and not now.blocks and p not in excluded and p.numel() >= LARGE:
            warning = (
                f"{name} has {p.numel()} weights in a layer of unknown type {unknown[p]}, and "
                f"{_FATES[is_whole]}. Describe its matrices with mlip_muon.optim.register_layout, "
                "or list it in `exclude` if it has none."
            )
        return Route(p, now, tuple(x for x in earlier if x[1] != now), warning)

    elements = elements_of(model)

    def both(name: str, p: Tensor) -> Route:
        whole = one(name, p, True)
        is_by_element = any(x.shape[0] == len(elements) for x in whole.entry.blocks)
        return one(name, p, False)._replace(whole=whole, elements=elements * is_by_element)

    return [both(name, p) for name, p in named_parameters(model).items()]


def route_by_shape(name: str, p: Tensor) -> Route:
    """For a bare parameter, which has no structure to go by."""
    blocks = blocks_by_shape(p)
    rule, reason = ("muon", "2-D") if blocks else ("adamw", "not 2-D")
    shape = LAZY if is_lazy(p) else tuple(p.shape)
    return Route(p, Entry(name, shape, rule, is_wide(p), reason, blocks))


def materialized(entry: Entry, p: Tensor) -> Entry:
    """Once a lazy parameter has its shape. The only one with a block is `LazyLinear`'s weight."""
    if entry.shape != LAZY:
        return entry
    blocks = [Block.dense(p.shape[1], p.shape[0], transposed=True) for _ in entry.blocks]
    return entry._replace(shape=tuple(p.shape), blocks=tuple(blocks))


def _collect(model: nn.Module, routing: int) -> tuple[dict[Tensor, Layout], dict[Tensor, str]]:
    """Every parameter's layout, and the class of the owner of those that no layout describes."""
    layouts: dict[Tensor, Layout] = {}
    owners: dict[Tensor, str] = {}
    for _, module in walk(model):
        for p in module.parameters(recurse=False):
            owners.setdefault(p, type_names(module)[0])
        if described := layouts_of(module, routing):
            for name, p in module.named_parameters(remove_duplicate=False):
                # A parent's word stands, and so does an embedding's.
                if name in described and (
                    p not in layouts or isinstance(described[name], Embedding)
                ):
                    layouts[p] = described[name]
    unknown = {p: owner for p, owner in owners.items() if p not in layouts}
    for x, owner in unknown.items():
        reason = f"no layout for {owner.rpartition('.')[2]}"
        layouts[x] = Layout(reason, blocks_by_shape(x), on_request=True, decay=is_wide(x))
    return layouts, unknown


def _without_vectors(layout: Layout) -> Layout:
    """Orthogonalizing a vector only sets its length."""
    if isinstance(layout, PerElement):
        return layout._replace(blocks=())
    shapes = [matrix.shape for matrix in matrices(layout.blocks)]
    if not shapes or any(min(shape[1:]) > 1 for shape in shapes):
        return layout
    is_readout = all(shape[2] == 1 for shape in shapes) and not layout.on_request
    return Layout(
        "readout vector" if is_readout else f"{layout.reason}, a vector", decay=layout.decay
    )


def _whole(layout: Layout, p: Tensor) -> Layout:
    """Whitening, unlike orthogonalizing, also suits vectors and tables that are no linear map."""
    blocks, reason = tuple(layout.blocks), layout.reason
    if isinstance(layout, Embedding) and len(blocks) == 1:  # each row is an element's own
        offset, (_, elements, width), (_, down, across), _ = blocks[0]
        blocks = (Block(offset, (elements, 1, width), (down, 0, across)),)
    elif isinstance(layout, PerElement) and p.ndim == 3 and p.numel():
        count, rows, cols = p.shape
        blocks = blocks or (Block(0, (count, rows, cols), (rows * cols, cols, 1)),)
    elif not layout.on_request:
        reason = _without_vectors(layout).reason
    return Layout(reason, blocks if p.numel() else (), decay=layout.decay)


def is_wide(p: Tensor) -> bool:
    """Whether a parameter has more axes than a bias or a gain."""
    return not is_lazy(p) and sum(n > 1 for n in p.shape) > 1


def blocks_by_shape(p: Tensor) -> tuple[Block, ...]:
    """With no layout, a 2-D parameter is taken as torch stores one: (output, input)."""
    if p.ndim == 2 and is_wide(p):
        return (Block.dense(p.shape[1], p.shape[0], transposed=True),)
    return ()
