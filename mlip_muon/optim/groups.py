"""Parameter groups that carry their part of the plan."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mlip_muon.optim.blocks import Block, check_cover, from_slices, slice_pair
from mlip_muon.optim.options import plain
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.routing import LARGE, Routed, Selection, blocks_by_shape, is_wide, route

Group = dict[str, Any]
UNNAMED = "parameter "


def param_groups(
    model: nn.Module,
    muon: Mapping[str, Any] | None = None,
    adam: Mapping[str, Any] | None = None,
    *,
    include: Selection = None,
    exclude: Selection = None,
    only: Selection = None,
) -> list[Group]:
    """Groups for `Muon` or `SOAP`: the matrices, then the rest with and without weight decay.

    `muon` and `adam` hold the options of the matrices and of the rest. `make_plan` describes
    the selections.
    """
    routed = route(model, include, exclude, only)
    if not any(entry.blocks for _, entry in routed):
        raise ValueError(
            "No trainable matrix is left for the Muon group. print(make_plan(model)) gives the "
            "reason for each parameter: change the selection, or register a layout."
        )
    return split_groups(routed, plain(muon or {}), plain(adam or {}))


def split_groups(routed: Routed, muon: Group, adam: Group) -> list[Group]:
    groups = []
    for is_matrix, options in (True, muon), (False, adam):
        for decay in True, False:
            members = [
                (p, e) for p, e in routed if bool(e.blocks) == is_matrix and e.decay == decay
            ]
            if members:
                group = {"params": [p for p, _ in members], "use_muon": is_matrix, **options}
                group["plan"] = tuple(entry.plain() for _, entry in members)
                groups.append(group if decay else group | {"weight_decay": 0.0})
    return groups


def with_plan(group: Group, start: int) -> list[Group]:
    """Any group that a user may write, as groups that have a plan. `start` numbers the unnamed."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("The order of a set changes between runs. Give the parameters in a list.")
    items = [given] if isinstance(given, Tensor) else list(given)
    named = [
        x if isinstance(x, tuple) else (f"{UNNAMED}{start + k}", x) for k, x in enumerate(items)
    ]
    options = plain({k: v for k, v in group.items() if k not in ("params", "plan")})
    if "plan" in group:
        entries = [Entry.from_plain(fields) for fields in group["plan"]]
        if [e.shape for e in entries] != [tuple(p.shape) for _, p in named]:
            raise ValueError(
                "A group's parameters no longer match its plan. Call param_groups again, with "
                "`exclude` or frozen parameters, and do not edit its lists."
            )
        named = [(e.name, p) for e, (_, p) in zip(entries, named, strict=True)]
    seen: set[Tensor] = set()
    for name, p in named:
        check_supported(name, p)
        if p in seen:
            raise ValueError(f"{name} is listed twice in one group. Remove the duplicate.")
        seen.add(p)
    if "plan" not in group and "use_muon" not in options:
        return _split_by_shape(named, options)
    if "plan" not in group:
        if "e3nn_reshaping" in options:
            reshaping = options["e3nn_reshaping"].items()
            options["e3nn_reshaping"] = {i: [slice_pair(e) for e in x] for i, x in reshaping}
        entries = [_as_told(k, name, p, options) for k, (name, p) in enumerate(named)]
    if options.get("use_muon") and not named:
        raise ValueError("A Muon group has no matrix. Use mlip_muon.param_groups to find them.")
    return [options | {"params": [p for _, p in named], "plan": tuple(e.plain() for e in entries)}]


def _as_told(index: int, name: str, p: Tensor, options: Group) -> Entry:
    """The entry of a parameter in a group with `use_muon`, as NequIP's and Allegro's have."""
    if not options["use_muon"]:
        return Entry(name, tuple(p.shape), "adamw", True, "in a group without use_muon")
    reshaping = options.get("e3nn_reshaping")
    if reshaping and index in reshaping:
        blocks = from_slices(reshaping[index])
    elif reshaping is not None and p.ndim == 2:
        blocks = (Block.dense(p.shape[0], p.shape[1]),)  # NequIP stores (input, output)
    else:
        blocks = blocks_by_shape(p)
    if not blocks:
        raise ValueError(
            f"{name}, of shape {list(p.shape)}, is in a Muon group but is not a matrix. Move it "
            "to a group with use_muon=False, or let mlip_muon.param_groups find its blocks."
        )
    check_cover(name, blocks, p.numel())
    return Entry(name, tuple(p.shape), "muon", True, "in a group with use_muon", blocks)


def _split_by_shape(named: list[tuple[str, Tensor]], options: Group) -> list[Group]:
    routed = []
    for name, p in named:
        if not p.requires_grad:
            continue
        blocks = blocks_by_shape(p)
        if not blocks and p.numel() >= LARGE:
            warnings.warn(
                f"{name} has {p.numel()} weights but is not 2-D, and goes to AdamW. Pass the model "
                "in place of its parameters, so that its blocks can be found.",
                stacklevel=2,
            )
        rule, reason = ("muon", "2-D") if blocks else ("adamw", "not 2-D")
        routed.append((p, Entry(name, tuple(p.shape), rule, is_wide(p), reason, blocks)))
    # The group's options are sorted by the rule that they belong to, once the rules are known.
    return split_groups(routed, {"shared": options}, {"shared": options})


def check_supported(name: str, p: Any) -> None:
    if not isinstance(p, Tensor):
        raise TypeError(f"{name} is a {type(p).__name__}. An optimizer takes tensors.")
    if hasattr(p, "placements") or hasattr(p, "local_shards") or hasattr(p, "_fsdp_flattened"):
        problem = "is sharded. Use DistributedDataParallel, which keeps matrices whole"
    elif p.layout != torch.strided:
        problem = "is sparse. Make it dense"
    elif p.is_complex():
        problem = "is complex. Store its real and imaginary parts as real parameters"
    elif p.dtype not in (torch.float32, torch.float64):
        problem = f"is {p.dtype}. Keep weights in float32 or float64, and use torch.autocast"
    elif not p.is_contiguous() and torch.empty_like(p, device="meta").stride() != p.stride():
        problem = "is a view with gaps. Give it memory of its own with .contiguous()"
    else:
        return
    raise ValueError(f"{name} {problem}.")
