"""Make a plan from a model's structure."""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn

from mlip_muon.optim.blocks import Block, check_cover, matrices
from mlip_muon.optim.layouts import Layout, layouts_of
from mlip_muon.optim.parameters import named_parameters, type_names, walk
from mlip_muon.optim.plan import Entry, Plan
from mlip_muon.optim.selection import Selector, select

LARGE = 1024  # entries from which an unrecognised parameter draws a warning

Selection = Iterable[Selector] | Selector | None
Routed = list[tuple[Tensor, Entry]]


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
    return Plan(tuple(entry for _, entry in route(model, include, exclude, only)))


def route(
    model: nn.Module, include: Selection = None, exclude: Selection = None, only: Selection = None
) -> Routed:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Routing needs the model, a torch.nn.Module, not a {type(model).__name__}."
        )
    layouts, unknown = _collect(model)

    def frozen(p: Tensor) -> str | None:
        return None if p.requires_grad else "is frozen"

    def unfit(p: Tensor) -> str | None:
        return frozen(p) or (
            None if layouts[p].blocks else f"is not a matrix ({layouts[p].reason})"
        )

    included = select(model, "include", include, unfit) | select(model, "only", only, unfit)
    excluded = select(model, "exclude", exclude, frozen)

    routed = []
    for name, p in named_parameters(model).items():
        if not p.requires_grad:
            continue
        layout = layouts[p]
        reason, blocks = layout.reason, tuple(layout.blocks)
        if p in excluded:
            reason, blocks = f"{reason}, excluded", ()
        elif p in included:
            reason = f"{reason}, selected"
        elif blocks and (layout.on_request or only is not None):
            reason, blocks = f"{reason}, not selected", ()
        if p in unknown and p not in included | excluded and p.numel() >= LARGE:
            warnings.warn(
                f"{name} has {p.numel()} weights in a layer of unknown type {unknown[p]}, and goes "
                "to AdamW. Describe its matrices with mlip_muon.optim.register_layout, or list it "
                "in `exclude` if it has none.",
                stacklevel=3,
            )
        if blocks:
            check_cover(name, blocks, p.numel())
        rule = "muon" if blocks else "adamw"
        routed.append((p, Entry(name, tuple(p.shape), rule, layout.decay, reason, blocks)))
    return routed


def _collect(model: nn.Module) -> tuple[dict[Tensor, Layout], dict[Tensor, str]]:
    """Every parameter's layout, and the class of the owner of those that no layout describes."""
    layouts: dict[Tensor, Layout] = {}
    owners: dict[Tensor, str] = {}
    for _, module in walk(model):
        for p in module.parameters(recurse=False):
            owners.setdefault(p, type_names(module)[0])
        if described := layouts_of(module):
            for name, p in module.named_parameters(remove_duplicate=False):
                # A parent's word stands, but a matrix that is tied to an embedding is one too.
                if name in described and (
                    p not in layouts or described[name].reason == "embedding"
                ):
                    layouts[p] = _without_vectors(described[name])
    unknown = {p: owner for p, owner in owners.items() if p not in layouts}
    for x, owner in unknown.items():
        reason = f"no layout for {owner.rpartition('.')[2]}"
        layouts[x] = Layout(reason, blocks_by_shape(x), on_request=True, decay=is_wide(x))
    return layouts, unknown


def _without_vectors(layout: Layout) -> Layout:
    """Orthogonalizing a vector only sets its length."""
    shapes = [matrix.shape for matrix in matrices(layout.blocks)]
    if not shapes or any(min(shape[1:]) > 1 for shape in shapes):
        return layout
    is_readout = all(shape[2] == 1 for shape in shapes) and not layout.on_request
    return Layout(
        "readout vector" if is_readout else f"{layout.reason}, a vector", decay=layout.decay
    )


def is_wide(p: Tensor) -> bool:
    """Whether a parameter has more axes than a bias or a gain."""
    return sum(n > 1 for n in p.shape) > 1


def blocks_by_shape(p: Tensor) -> tuple[Block, ...]:
    """With no layout, a 2-D parameter is taken as torch stores one: (output, input)."""
    if p.ndim == 2 and is_wide(p):
        return (Block.dense(p.shape[1], p.shape[0], transposed=True),)
    return ()
