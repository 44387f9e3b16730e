"""Make a plan from a model's structure."""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mlip_muon.optim.structure.atomic_numbers import elements_of
from mlip_muon.optim.structure.blocks import Block, check_cover, matrices
from mlip_muon.optim.structure.layouts.registry import Embedding, Layout, PerElement, layouts_of
from mlip_muon.optim.structure.parameters import type_names, walk
from mlip_muon.optim.structure.plan import Entries, Entry, Plan
from mlip_muon.optim.structure.selection import Selector, select

LARGE = 1024  # entries from which an unrecognised parameter draws a warning
LAZY = (-1,)  # the shape of a parameter that has none yet
NO_LAYOUT = "no layout for "
RESTS = {"muon": "adamw", "soap": "adamw", "auto": "entrywise"}  # for parameters with no blocks

Selection = Iterable[Selector] | Selector | None


class Routing(NamedTuple):
    """The entry of each parameter, of the frozen ones too, in the model's order."""

    linear: Entries  # under Muon and SOAP, which take only linear maps
    whole: Entries  # under Auto, which takes every block
    elements: tuple[int, ...] = ()  # the model's atomic numbers, if a block has a matrix for each


def make_plan(
    model: nn.Module,
    *,
    rule: str = "muon",
    include: Selection = None,
    exclude: Selection = None,
    only: Selection = None,
) -> Plan:
    """Say, for each trainable parameter, which rule updates it, in which blocks, and why.

    `rule` is "muon", "soap" or "auto". Hidden linear maps get it, and under "auto" every block.
    `include` adds to them, `only` takes their place, and `exclude` overrides both. Each is a list
    of regular expressions on names, module classes, parameters, `{"type": "ClassName"}` or
    `{"name": "full.name"}`.
    """
    if rule not in RESTS:
        raise ValueError(f"rule is {rule!r}. It must be one of {', '.join(RESTS)}.")
    routing = route(model, include, exclude, only)
    entries = routing.whole if rule == "auto" else routing.linear
    trainable = (entry for p, entry in entries.items() if p.requires_grad)
    plan = Plan(tuple(x._replace(rule=rule if x.blocks else RESTS[rule]) for x in trainable))
    for entry in plan:
        check_entry(entry)
    return plan


def route(
    model: nn.Module, include: Selection = None, exclude: Selection = None, only: Selection = None
) -> Routing:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Routing needs the model, a torch.nn.Module, not a {type(model).__name__}."
        )
    names, layouts = _collect(model)

    def frozen(p: Tensor) -> str | None:
        return None if p.requires_grad else "is frozen"

    def unfit(p: Tensor) -> str | None:
        layout = _without_vectors(layouts[p])
        return frozen(p) or (None if layout.blocks else f"is not a matrix ({layout.reason})")

    included = select(model, "include", include, unfit) | select(model, "only", only, unfit)
    excluded = select(model, "exclude", exclude, frozen)

    def entry(p: Tensor, is_whole: bool) -> Entry:
        if is_lazy(p):  # of its blocks, only the outputs are known
            kept = [x for x in layouts[p].blocks if is_whole or x.shape[2] > 1]
            layout = layouts[p]._replace(blocks=kept)
        else:
            layout = _whole(layouts[p], p) if is_whole else _without_vectors(layouts[p])
        reason, blocks = layout.reason, tuple(layout.blocks)
        if p in excluded:
            reason, blocks = f"{reason}, excluded", ()
        elif blocks and p in included:
            reason = f"{reason}, selected"
        elif blocks and (layout.on_request or only is not None):
            reason, blocks = f"{reason}, not selected", ()
        rule = "muon" if blocks else "adamw"
        return Entry(names[p], shape_of(p), rule, layout.decay, reason, blocks)

    linear, whole = ({p: entry(p, is_whole) for p in names} for is_whole in (False, True))
    elements = elements_of(model)
    counts = {block.shape[0] for x in whole.values() for block in x.blocks}
    return Routing(linear, whole, elements if len(elements) in counts else ())


def entry_by_shape(name: str, p: Tensor) -> Entry:
    """For a bare parameter, which has no structure to go by."""
    blocks = blocks_by_shape(p)
    rule, reason = ("muon", "2-D") if blocks else ("adamw", "not 2-D")
    return Entry(name, shape_of(p), rule, is_wide(p), reason, blocks)


def check_entry(entry: Entry) -> None:
    """For a parameter that is about to be trained."""
    size, reason = math.prod(entry.shape), entry.reason
    if entry.blocks and entry.shape != LAZY:
        check_cover(entry.name, entry.blocks, size)
    elif size >= LARGE and reason.startswith(NO_LAYOUT) and not reason.endswith(", excluded"):
        owner = reason.removeprefix(NO_LAYOUT).partition(",")[0]
        fate = "is updated entry by entry" if entry.rule == RESTS["auto"] else "goes to AdamW"
        warnings.warn(
            f"{entry.name} has {size} weights in a layer of unknown type {owner}, and {fate}. "
            "Describe its matrices with mlip_muon.optim.register_layout, or list it in `exclude` "
            "if it has none.",
            stacklevel=3,
        )


def shape_of(p: Tensor) -> tuple[int, ...]:
    return LAZY if is_lazy(p) else tuple(p.shape)


def materialized(entry: Entry, p: Tensor) -> Entry:
    """Once a lazy parameter has its shape. The only one with a block is `LazyLinear`'s weight."""
    if entry.shape != LAZY or is_lazy(p):
        return entry
    blocks = [Block.dense(p.shape[1], p.shape[0], transposed=True) for _ in entry.blocks]
    return entry._replace(shape=tuple(p.shape), blocks=tuple(blocks))


def _collect(model: nn.Module) -> tuple[dict[Tensor, str], dict[Tensor, Layout]]:
    """Every parameter's first name, and its layout."""
    names: dict[Tensor, str] = {}
    layouts: dict[Tensor, Layout] = {}
    unknown: dict[Tensor, Layout] = {}
    for prefix, module in walk(model):
        for key, p in module.named_parameters(recurse=False):
            if p not in names:
                names[p], reason = prefix + key, NO_LAYOUT + type_names(module)[0].split(".")[-1]
                unknown[p] = Layout(reason, blocks_by_shape(p), on_request=True, decay=is_wide(p))
        if described := layouts_of(module):
            for name, p in module.named_parameters(remove_duplicate=False):
                # A parent's word stands, and so does an embedding's.
                if name in described and (
                    p not in layouts or isinstance(described[name], Embedding)
                ):
                    layouts[p] = described[name]
    return names, unknown | layouts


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
    if is_wide(p) and p.ndim == 2:
        return (Block.dense(p.shape[1], p.shape[0], transposed=True),)
    return ()
