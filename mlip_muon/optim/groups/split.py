"""Parameter groups that carry their part of the plan."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.structure.bare import warn_of_hidden_blocks
from mlip_muon.optim.structure.blocks import Block, from_slices, slice_pair
from mlip_muon.optim.structure.parameters import can_train
from mlip_muon.optim.structure.plan import Entries, Entry
from mlip_muon.optim.structure.routing import (
    Routing,
    Selection,
    blocks_by_shape,
    entry_by_shape,
    materialized,
    route,
    shape_of,
)

Group = dict[str, Any]
UNNAMED = "parameter "
FOR_AUTO = "for_auto"  # the key of Auto's plan and the atomic numbers, until an optimizer takes it


def entries_of(*groups: Mapping[str, Any]) -> Entries:
    pairs = (pair for x in groups for pair in zip(x["params"], x["plan"], strict=False))
    return {p: materialized(Entry.from_plain(fields), p) for p, fields in pairs}


def as_group(entries: Entries) -> Group:
    """The inverse of `entries_of`. The plan is of built-in types, since it is saved."""
    return {"params": list(entries), "plan": tuple(entry.plain() for entry in entries.values())}


def matches_its_plan(group: Group) -> bool:
    shapes = [entry.shape for entry in entries_of(group).values()]
    return len(shapes) == len(group["plan"]) and shapes == [*map(shape_of, group["params"])]


def param_groups(
    model: nn.Module,
    muon: Mapping[str, Any] | None = None,
    adam: Mapping[str, Any] | None = None,
    *,
    include: Selection = None,
    exclude: Selection = None,
    only: Selection = None,
    **options: Any,
) -> list[Group]:
    """Groups for any of our optimizers: the matrices, then the rest with and without weight decay.

    `options` are for every group. `muon` and `adam` hold those of the matrices and of the rest,
    and win. `make_plan` describes the selections.
    """
    routing = route(model, include, exclude, only)
    if not any(entry.blocks and p.requires_grad for p, entry in routing.linear.items()):
        raise ValueError(
            "No trainable matrix is left for the Muon group. print(make_plan(model)) gives the "
            "reason for each parameter: change the selection, or register a layout."
        )
    return split_groups(routing, *(plain({**options, **(x or {})}) for x in (muon, adam)))


def split_groups(
    routing: Routing, muon: Group, adam: Group, params: Iterable[Tensor] | None = None
) -> list[Group]:
    """A group for each kind among `params`, or among all. Frozen ones are in theirs too."""
    kinds: dict[tuple[bool, bool], Entries] = {}
    for p in routing.linear if params is None else params:
        entry = routing.linear[p]
        kinds.setdefault((bool(entry.blocks), entry.decay), {})[p] = entry
    groups = []
    for (is_matrix, decay), entries in sorted(kinds.items(), reverse=True):
        group = as_group(entries) | {"use_muon": is_matrix, **(muon if is_matrix else adam)}
        group[FOR_AUTO] = tuple(routing.whole[p].plain() for p in entries), routing.elements
        groups.append(group if decay else group | {"weight_decay": 0.0})
    return groups


def with_plan(group: Group, start: int, may_be_sharded: bool) -> list[Group]:
    """Any group that a user may write, as groups that have a plan. `start` numbers the unnamed."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("The order of a set changes between runs. Give the parameters in a list.")
    items = [given] if isinstance(given, Tensor) else list(given)
    named = [
        x if isinstance(x, tuple) else (f"{UNNAMED}{start + k}", x) for k, x in enumerate(items)
    ]
    options = plain({key: x for key, x in group.items() if key not in ("params", "plan")})
    if "plan" in group:
        options |= {"params": [p for _, p in named], "plan": group["plan"]}
        if not matches_its_plan(options):
            raise ValueError(
                "A group's parameters no longer match its plan. Call param_groups again, with "
                "`exclude` or frozen parameters, and do not edit its lists."
            )
        named = [(entry.name, p) for p, entry in entries_of(options).items()]
    is_told, seen = "use_muon" in group and "plan" not in group, set()
    for name, p in named:
        if can_train(p) or (is_told and is_lazy(p)):
            check_supported(name, p, may_be_sharded)
        if p in seen:
            raise ValueError(f"{name} is listed twice in one group. Remove the duplicate.")
        seen.add(p)
    if "plan" in group:
        return [options]
    if not is_told:
        warn_of_hidden_blocks(named)
        entries = {p: entry_by_shape(name, p) for name, p in named}
        # The options are sorted by the rule that they belong to, once the rules are known.
        return split_groups(Routing(entries, entries), {"shared": options}, {"shared": options})
    if options["use_muon"] and not named:
        raise ValueError("A Muon group has no matrix. Use mlip_muon.param_groups to find them.")
    if "e3nn_reshaping" in options:
        reshaping = options["e3nn_reshaping"].items()
        options["e3nn_reshaping"] = {i: [slice_pair(e) for e in x] for i, x in reshaping}
    entries = {p: _as_told(k, name, p, options) for k, (name, p) in enumerate(named)}
    return [options | as_group(entries)]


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
    return Entry(name, tuple(p.shape), "muon", True, "in a group with use_muon", blocks)


def check_supported(name: str, p: Any, may_be_sharded: bool) -> None:
    if not isinstance(p, Tensor):
        raise TypeError(f"{name} is a {type(p).__name__}. An optimizer takes tensors.")
    if _torch.is_sharded(p) and not (may_be_sharded and _torch.shard_place(p)):
        problem = (
            "is sharded. Use DistributedDataParallel, or fully_shard with "
            "Auto(model, process_group=torch.distributed.group.WORLD)"
        )
    elif is_lazy(p):
        problem = "has no shape yet. Run the model once, or give the optimizer the model"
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
