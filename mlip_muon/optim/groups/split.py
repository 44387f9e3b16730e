"""Parameter groups that carry their part of the plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.structure.bare import warn_of_hidden_blocks
from mlip_muon.optim.structure.blocks import Block, check_cover, from_slices, slice_pair
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.routing import (
    Route,
    Selection,
    blocks_by_shape,
    route,
    route_by_shape,
)

Group = dict[str, Any]
UNNAMED = "parameter "


class Note(NamedTuple):
    """What a group tells the optimizer of one parameter, which may be frozen, besides the plan."""

    parameter: Tensor
    place: int  # its index in its group, once all are unfrozen
    options: Group | None  # if no group is of its kind, those that one would have had
    entries: tuple[tuple[int | None, Any], ...]  # plain, by routing; first the current one, None
    warning: str
    elements: tuple[int, ...]  # as a `Route` has them


def param_groups(
    model: nn.Module,
    muon: Mapping[str, Any] | None = None,
    adam: Mapping[str, Any] | None = None,
    *,
    include: Selection = None,
    exclude: Selection = None,
    only: Selection = None,
) -> list[Group]:
    """Groups for any of our optimizers: the matrices, then the rest with and without weight decay.

    `muon` and `adam` hold the options of the matrices and of the rest. `make_plan` describes
    the selections.
    """
    routes = route(model, include, exclude, only)
    if not any(x.entry.blocks and x.parameter.requires_grad for x in routes):
        raise ValueError(
            "No trainable matrix is left for the Muon group. print(make_plan(model)) gives the "
            "reason for each parameter: change the selection, or register a layout."
        )
    return split_groups(routes, plain(muon or {}), plain(adam or {}))


def split_groups(routes: Sequence[Route], muon: Group, adam: Group) -> list[Group]:
    """A group for each kind of trainable parameter.

    A group that an older routing would have had stays, even if it is empty, so that a scheduler
    fits the states of both. What the optimizer must know besides the plan is under `notes`.
    If nothing is trainable, they come in a group without `use_muon`, which is no group to keep.
    """

    def kind(entry: Entry) -> tuple[bool, bool]:
        return bool(entry.blocks), entry.decay

    def options(is_matrix: bool, decay: bool) -> Group:
        group = {"use_muon": is_matrix, **(muon if is_matrix else adam)}
        return group if decay else group | {"weight_decay": 0.0}

    trainable = [x for x in routes if x.parameter.requires_grad]
    entries = [entry for x in trainable for entry in (x.entry, *dict(x.earlier).values())]
    groups = {}
    for its in sorted(set(map(kind, entries)), reverse=True):
        members = [x for x in trainable if kind(x.entry) == its and not is_lazy(x.parameter)]
        groups[its] = {"params": [x.parameter for x in members], **options(*its)}
        groups[its]["plan"] = tuple(x.entry.plain() for x in members)
    indices = {p: k for group in groups.values() for k, p in enumerate(group["params"])}
    places: Counter[tuple[bool, bool]] = Counter()
    first: Group = next(iter(groups.values()), {"params": [], "plan": ()})
    for x in routes:
        its = kind(x.entry)
        # Built-in types, since the group may be given to another optimizer, and saved with it.
        variants = [
            (tuple((k, e.plain()) for k, e in ((None, y.entry), *y.earlier)), y.warning)
            for y in (x, x.whole or x)
        ]
        own = None if its in groups else options(*its)
        note = indices.get(x.parameter, x.parameter), places[its], own, *variants, x.elements
        groups.get(its, first).setdefault("notes", []).append(note)
        places[its] += 1
    return list(groups.values()) or [first]


def without_notes(given: Group, whole: bool) -> tuple[Group, list[Note]]:
    """The group and its notes. With `whole`, its plan gets every block that they know."""
    group, notes = {key: x for key, x in given.items() if key != "notes"}, []
    plan = list(group["plan"])
    for which, place, options, *variants in given.get("notes", ()):
        entries, warning = variants[whole]
        elements = variants[2] if variants[2:] else ()  # an older release's groups have none
        p = group["params"][which] if isinstance(which, int) else which
        notes.append(Note(p, place, options, entries, warning, elements))
        if isinstance(which, int):
            plan[which] = Route(p, Entry.from_plain(entries[0][1]), (), warning).check().plain()
    return group | {"plan": tuple(plan)}, notes


def with_plan(group: Group, start: int, may_be_sharded: bool) -> list[Group]:
    """Any group that a user may write, as groups that have a plan. `start` numbers the unnamed."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("The order of a set changes between runs. Give the parameters in a list.")
    items = [given] if isinstance(given, Tensor) else list(given)
    named = [
        x if isinstance(x, tuple) else (f"{UNNAMED}{start + k}", x) for k, x in enumerate(items)
    ]
    options = plain({k: v for k, v in group.items() if k not in ("params", "plan", "notes")})
    options["notes"] = list(group.get("notes", ()))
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
        if not is_lazy(p) or "use_muon" in options:
            check_supported(name, p, may_be_sharded)
        if p in seen:
            raise ValueError(f"{name} is listed twice in one group. Remove the duplicate.")
        seen.add(p)
    if "plan" not in group and "use_muon" not in options:
        # The options are sorted by the rule that they belong to, once the rules are known.
        warn_of_hidden_blocks(named)
        shared = {"shared": {k: v for k, v in options.items() if k != "notes"}}
        return split_groups([route_by_shape(name, p) for name, p in named], shared, shared)
    if "plan" not in group:
        if "e3nn_reshaping" in options:
            reshaping = options["e3nn_reshaping"].items()
            options["e3nn_reshaping"] = {i: [slice_pair(e) for e in x] for i, x in reshaping}
        entries = [_as_told(k, name, p, options) for k, (name, p) in enumerate(named)]
    if options.get("use_muon") and not named and "plan" not in group:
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
