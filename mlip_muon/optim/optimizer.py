"""torch's contract, for any rule."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlip_muon.compiler import require_compiler
from mlip_muon.optim import _torch
from mlip_muon.optim.engine import parts
from mlip_muon.optim.engine.binding import RECAPTURE, Binding
from mlip_muon.optim.engine.consolidation import Share, whole_state
from mlip_muon.optim.engine.keeping import Keep, Keeping
from mlip_muon.optim.engine.schedule import COUNTERS, SQUARED_RATES, next_rate
from mlip_muon.optim.engine.sharing import chosen_group
from mlip_muon.optim.engine.sizes import update_sizes
from mlip_muon.optim.engine.stepper import Stepper, unscale
from mlip_muon.optim.groups import loading
from mlip_muon.optim.groups.frozen import Frozen
from mlip_muon.optim.groups.options import FORMAT, SIZED, Defaults
from mlip_muon.optim.groups.split import (
    Group,
    Note,
    param_groups,
    split_groups,
    with_plan,
    without_notes,
)
from mlip_muon.optim.legacy.states import upgraded, upgraded_pickle
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.structure.owners import Owners
from mlip_muon.optim.structure.plan import Entry, Plan
from mlip_muon.optim.structure.routing import route
from mlip_muon.optim.structure.weights import Matrices

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

logger = logging.getLogger("mlip_muon")


class BlockOptimizer(_torch.Optimizer):
    """One matrix rule on the blocks of a plan, and an entrywise rule on the rest.

    A subclass names its `rule`, whose options are then its keyword arguments.
    """

    rule: ClassVar[type[Rule[Any]]]
    adamw_defaults: ClassVar[dict[str, Any]] = {}  # where they are not AdamW's own
    _unplaced: list[Note]  # of groups that are all frozen, until there is one to take them in
    _sized: Sequence[str] = ()  # the options that follow the size of the weights
    _owners: Owners | None = None  # if it was given the model
    _keep: Keep | None = None  # as the user gave it
    _keeping: Keeping | None = None  # from that, or from a loaded state
    _consolidated: Mapping[Tensor, dict[str, Tensor]] | None = None  # until the state changes

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        *,
        adam: Mapping[str, Any] | None = None,
        compile: bool | None = False,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        options["lr"] = lr
        self._sized = [key for key in SIZED if lr is None and options.get(key) is None]
        options = {key: x for key, x in options.items() if x is not None or key not in SIZED}
        matrix = self.rule.options_type.defaults() | plain(options)
        process_group = chosen_group(process_group)
        given = matrix, plain(adam or {}), self.adamw_defaults, process_group is not None
        self._defaults = defaults = Defaults(self.rule, *given, [])
        self._binding = Binding(defaults.subgroups, compile, process_group)
        self._frozen, self._unplaced = Frozen(), []
        for is_matrix in True, False:  # so that an option is checked even if no group takes it
            defaults.complete({"use_muon": is_matrix}, "the optimizer")
        shared = {key: matrix[key] for key in ("lr", "momentum", "weight_decay")}
        if isinstance(params, nn.Module):
            self._owners = Owners(params)
            params = (
                split_groups(route(params), {}, {}) if self.rule.entrywise else param_groups(params)
            )
        super().__init__(params, shared)  # type: ignore[arg-type]
        matrices = [p for p in self._matrices() if p.requires_grad or p not in self._frozen.places]
        if not matrices:
            raise ValueError(
                f"None of the parameters is a matrix. Give {type(self).__name__} the model in "
                "place of its parameters, so that it can find the blocks inside flat weights."
            )
        if compile:
            require_compiler(matrices[0].device)
        self._tell(f"{type(self).__name__} {Plan(tuple(self._trained())).summary()}")

    def _tell(self, line: str) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            logger.info(line)

    def _trained(self) -> Iterator[Entry]:
        return (Entry.from_plain(x) for group in self.param_groups for x in group["plan"])

    def _before_first_step(self) -> None:
        """For a subclass to set options that follow from the weights."""

    def _begin(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """For a subclass to edit the first state of parameters that have not yet had a step."""

    def _entries(self) -> list[tuple[Tensor, Any]]:
        """Of the frozen parameters too."""
        pairs = [x for g in self.param_groups for x in zip(g["params"], g["plan"], strict=True)]
        return pairs + [(p, self._frozen.entries[p][None]) for p in self._frozen.waiting]

    def _matrices(self) -> Matrices:
        return {p: x for p, fields in self._entries() if (x := Entry.from_plain(fields).blocks)}

    def _names(self) -> dict[Tensor, str]:
        return {p: fields[0] for p, fields in self._entries()}

    def _admit(self) -> None:
        self._frozen.admit(self.param_groups, self._defaults)

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        self._admit()
        entries, remarks, size, memory, adamws = [], {}, 0, 0, 0
        for group in self.param_groups:
            options = self.rule.options_type.read(self._defaults.matrix | group)
            rules = [self.rule.for_blocks(has_blocks) for has_blocks in (False, True)]
            shapes = [parts.state_shapes(rule, options) for rule in rules]
            for p, entry in zip(group["params"], map(Entry.from_plain, group["plan"]), strict=True):
                found = parts.parts_of(entry, rules[bool(entry.blocks)], options)
                entries.append(entry)
                remarks[entry.name] = parts.remark(entry, found, options)
                size += (own := sum(parts.state_size(x, shapes[bool(entry.blocks)]) for x in found))
                memory += own * p.dtype.itemsize
                adamws += 2 * p.numel() * p.dtype.itemsize
        if not self.rule.entrywise:  # part of its state lies outside the batches
            return Plan(tuple(entries), remarks)
        return Plan(tuple(entries), remarks, size, state_ratio=memory / max(adamws, 1))

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped, as a scalar on the parameters' device."""
        return torch.as_tensor(self.param_groups[0]["skipped"]).to(torch.int64)

    @property
    def rates_in_use(self) -> list[float]:
        """Each group's rate in the last step, after `lr_ratio` and annealing; or in the first."""
        groups = self.param_groups
        return [float(x["rate_in_use"]) if x["steps"] else next_rate(x) for x in groups]

    @torch.no_grad()
    def update_sizes(self) -> dict[str, Tensor]:
        """‖last update‖ / ‖weights‖ of each block, without weight decay, by parameter name."""
        return update_sizes(self._stepper(is_for_a_step=False))

    def add_param_group(self, param_group: Group) -> None:
        """Without `use_muon`, a group is split into its 2-D parameters and the rest."""
        held = {p for group in self.param_groups for p in group["params"]}
        defaults, frozen, first = self._defaults, self._frozen, len(self.param_groups)
        whole = self.rule.entrywise is not None
        planned = with_plan(param_group, len(held), defaults.may_be_sharded)
        pairs = [without_notes(group, whole) for group in planned]
        unplaced = [note for group, its in pairs if "use_muon" not in group for note in its]
        pairs = [(group, its) for group, its in pairs if "use_muon" in group]
        for group, _ in pairs if self._sized else ():
            defaults.matrix.update(defaults.for_the_size_of(group, self._sized))
            self.defaults["lr"] = defaults.matrix["lr"]
        groups = [defaults.complete(x, f"group {first + k}") for k, (x, _) in enumerate(pairs)]
        for group in groups:
            for p, entry in zip(group["params"], group["plan"], strict=True):
                if (p in held and p not in frozen.places) or not p.is_leaf:
                    problem = "is already in another group" if p in held else "is not a leaf tensor"
                    raise ValueError(f"{entry[0]} {problem}. Remove it from this one.")
        for group, (_, notes) in zip(groups, pairs, strict=True):
            for p in (p for p in group["params"] if p in frozen.places):
                frozen.release(p, self.param_groups)
            self.param_groups.append(self._binding.watch(group))
            frozen.add(notes, self.param_groups, len(self.param_groups) - 1, defaults)
        for note in (x for _, notes in pairs for x in notes if x.elements):
            defaults.elements[:] = note.elements
        self._unplaced += unplaced
        if self.param_groups:
            frozen.add(self._unplaced, self.param_groups, 0, defaults)
            self._unplaced.clear()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._admit()
        super().zero_grad(set_to_none)

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, skip: bool | Tensor = False
    ) -> Any:
        """Take one step, unless a gradient is not finite or `skip`, a bool or a scalar, is true."""
        loss = None
        if closure is not None:  # first: Lightning clips the gradients in it
            with torch.enable_grad():
                loss = closure()
        if self._owners:
            self._owners.check(self._names)
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        # `GradScaler.unscale_` has passed over a parameter that was not yet in a group.
        if found_inf is None or grad_scale is not None:
            self._admit()
        self._consolidated = None
        with torch.no_grad():
            stepper = self._stepper()
            self._binding.rate_check.check(stepper)
            gradients = stepper.gradients()
            if grad_scale is not None:
                unscale(gradients, grad_scale)
            groups, keeping = self.param_groups, self._keeping
            with keeping.around_a_step(groups) if keeping else nullcontext():
                stepper.step(gradients, [x["calls"] for x in groups], (skip, found_inf))
        for group in self.param_groups:
            dict.update(group, calls=group["calls"] + 1)  # it is no edit of the user's
        self._binding.publish(lambda p: p.grad is not None)
        return loss

    def _stepper(self, is_for_a_step: bool = True) -> Stepper:
        """Sizes are taken at the first step, since weights may be loaded or broadcast till then."""
        binding = self._binding
        if is_first := not any(self.state.values()):
            self._before_first_step()
        stepper = binding.current(self.param_groups, self.state)
        self._take_state(is_stale=is_first and not is_for_a_step)
        return stepper

    def _take_state(self, is_stale: bool) -> None:
        binding = self._binding
        if binding.stepper and self.state is not binding.state:
            self._begin({p: binding.stepper.state[p] for p in binding.stateless})
        self.state, binding.is_stale = binding.state, is_stale

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Until the next step, let `state_dict()` give the whole state on rank `to` of the group.

        Every process must call it. Lightning does, since it knows the name from torch's
        `ZeroRedundancyOptimizer`. Without a `process_group` the state is whole already.
        """
        if (group := self._binding.process_group) is None:
            return
        if to not in range(group.size()):
            raise ValueError(f"to is {to!r}. Give a rank from 0 to {group.size() - 1}.")
        self._admit()
        self._consolidated = whole_state(self.param_groups, self.state, group, group.rank() == to)

    def state_dict(self) -> dict[str, Any]:
        """With a `process_group`, it is whole only if it has just been consolidated. Otherwise it
        is this process's share, which `torch.save` refuses.
        """
        self._admit()
        saved = super().state_dict()
        processes = self._binding.process_group
        kind = Share if processes and processes.size() > 1 else dict
        saved["state"] = {key: kind(state) for key, state in saved["state"].items() if state}
        if whole := self._consolidated:
            params = [p for group in self.param_groups for p in group["params"]]
            saved["state"] = {k: whole.get(params[k], {}) | x for k, x in saved["state"].items()}
        saved["param_groups"] = groups = [*map(_with_plain_counters, saved["param_groups"])]
        if self._keeping:  # in a group, since torch.distributed.checkpoint drops our own key
            groups[0]["keep"] = self._keeping.saved(self._names())
        counts = {"calls": groups[0]["calls"], "skipped": self.skipped_steps}
        counts[SQUARED_RATES] = [group[SQUARED_RATES] for group in groups]
        return saved | {"mlip_muon": {"format": FORMAT, **counts}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of the same model and selection. Any other changes nothing, and raises."""
        saved, binding, defaults = dict(state_dict), self._binding, self._defaults
        self._admit()
        for hook in self._hooks_before_load():
            saved = hook(self, saved) or saved
        saved = upgraded(saved, self.param_groups)
        places = loading.arranged(saved["param_groups"], self.param_groups, self._frozen, defaults)
        groups, state, names, rates = [], {}, {}, []
        for own, stored, place in zip(
            self.param_groups, saved["param_groups"], places, strict=True
        ):
            group = {**own, **stored, **place}
            group.pop("keep", None)
            if "e3nn_reshaping" in own:  # a checkpoint may have turned its keys into text
                group["e3nn_reshaping"] = own["e3nn_reshaping"]
            rule = defaults.rule_of(own, "a group")
            for key, option in defaults.readable(rule).items():
                if isinstance(group.get(key), Tensor):
                    group[key] = group[key].item()
                if isinstance(own.get(key), Tensor):  # a captured step points to it
                    option.check(key, group[key], "a saved group")
                    rates.append((own[key], group[key]))
                    group[key] = own[key]
            groups.append(group)
            for p, fields, key in zip(
                place["params"], place["plan"], stored["params"], strict=True
            ):
                if saved["state"].get(key):
                    state[p], names[p] = saved["state"][key], fields[0]
        new = binding.build(groups, state, "saved group")
        for p, found in state.items():
            loading.check_tensors(names[p], found, new.state.get(p, {}))
        old = binding.stepper
        if old and old.is_captured and old.fixed_in_a_capture() != new.fixed_in_a_capture():
            raise RuntimeError(f"A captured step cannot follow this state's options. {RECAPTURE}")
        keeping = self._stored_keeping(saved, is_captured=bool(old and old.is_captured))

        self._keeping, self._consolidated = keeping, None
        if self._keep and keeping:  # so that its drift goes on from the same start
            self._keep.state = keeping.state
        binding.bind(new, self.param_groups, groups, state)
        # An empty state is measured anew at the first step.
        self._take_state(is_stale=not state)
        held = {p for group in groups for p in group["params"]}
        self._frozen.waiting = [p for p in self._frozen.places if p not in held]
        for tensor, value in rates:
            tensor.detach().fill_(value)
        for hook in self._hooks_after_load():
            hook(self)

    def _stored_keeping(self, saved: Mapping[str, Any], is_captured: bool) -> Keeping | None:
        """A state's own memory holds, since `remember` may since have seen the tuned weights."""
        own, stored = self._keeping, saved["param_groups"][0].get("keep")
        if stored is None:
            if own and saved["state"]:
                warnings.warn(
                    "This state holds no keep, so the run goes on with the one that was given. "
                    "Make that from the model as it was before fine-tuning.",
                    stacklevel=3,
                )
            return own
        found = Keeping.restored(stored, self._names())
        if is_captured and own and own.acts_as(found):
            return own
        if is_captured:
            raise RuntimeError(f"A captured step cannot follow this state's keep. {RECAPTURE}")
        return found

    def __getstate__(self) -> dict[str, Any]:
        """Built-in types and tensors alone, so that a pickle outlives the layout of our modules."""
        if self._binding.process_group:
            raise TypeError(
                "This optimizer holds one process's share of the state, so a copy would lack the "
                "others. Save its state_dict() after consolidate_state_dict(), or with "
                "torch.distributed.checkpoint."
            )
        return {
            "defaults": self.defaults,
            "state": {p: dict(state) for p, state in self.state.items()},
            "param_groups": [*map(_with_plain_counters, self.param_groups)],
            "_defaults": (self.rule.name, *self._defaults[1:4]),
            "_elements": self._defaults.elements,
            "_compile": self._binding.compile,
            "_frozen": [*vars(self._frozen).values()],
            **({"_keeping": (kept.state, kept.parameters)} if (kept := self._keeping) else {}),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_pickle(state)
        groups, (_, matrix, *rest) = state["param_groups"], state["_defaults"]
        matrix = {
            key: matrix.get(key, groups[0].get(key)) for key in self.rule.options_type.declared()
        }
        elements = [*state.get("_elements", ())]
        self._defaults = Defaults(self.rule, matrix, *rest)._replace(elements=elements)
        self._binding = Binding(self._defaults.subgroups, state["_compile"])
        self._frozen, self._unplaced = Frozen(*state["_frozen"]), []
        self._keeping = Keeping(*state["_keeping"]) if "_keeping" in state else None
        groups = [self._binding.watch(group) for group in groups]
        tensors = defaultdict(dict, state["state"])
        super().__setstate__(
            {"defaults": state["defaults"], "state": tensors, "param_groups": groups}
        )


def _with_plain_counters(group: Group) -> Group:
    return {**group, **{key: kind(group[key]) for key, kind in COUNTERS.items()}}
