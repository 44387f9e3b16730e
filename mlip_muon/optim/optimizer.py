"""torch's contract, for any rule."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlip_muon.compiler import require_compiler
from mlip_muon.optim import _torch
from mlip_muon.optim.groups import loading
from mlip_muon.optim.groups.options import SIZED, Defaults
from mlip_muon.optim.groups.split import (
    FOR_AUTO,
    Group,
    as_group,
    entries_of,
    param_groups,
    split_groups,
    with_plan,
)
from mlip_muon.optim.legacy.plans import adopted, fit_schedulers
from mlip_muon.optim.legacy.states import upgraded, upgraded_pickle
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.stepping.binding import RECAPTURE, Binding
from mlip_muon.optim.stepping.consolidation import Share, whole_state
from mlip_muon.optim.stepping.keeping import Keeping, MemoryLike
from mlip_muon.optim.stepping.parts import remark
from mlip_muon.optim.stepping.schedule import COUNTERS, next_rate
from mlip_muon.optim.stepping.sharing import chosen_group
from mlip_muon.optim.stepping.sizes import update_sizes
from mlip_muon.optim.stepping.stepper import Stepper, unscale
from mlip_muon.optim.structure.layouts.registry import ROUTING
from mlip_muon.optim.structure.owners import Owners
from mlip_muon.optim.structure.parameters import can_train, is_frozen
from mlip_muon.optim.structure.plan import Entries, Plan
from mlip_muon.optim.structure.routing import check_entry, route
from mlip_muon.optim.structure.weights import BlocksOf

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

logger = logging.getLogger("mlip_muon")


class BlockOptimizer(_torch.Optimizer):
    """One matrix rule on the blocks of a plan, and an entrywise rule on the rest.

    A subclass names its `rule`, whose options are then its keyword arguments.
    """

    rule: ClassVar[type[Rule[Any]]]
    adamw_defaults: ClassVar[dict[str, Any]] = {}  # where they are not AdamW's own
    _began_frozen: dict[Tensor, str]  # or lazy, with their names. They may move to a later group.
    _sized: Sequence[str] = ()  # the options that follow the size of the weights
    _owners: Owners | None = None  # if it was given the model
    _keep: MemoryLike | None = None  # as the user gave it
    _keeping: Keeping | None = None  # from that, or from a loaded state
    _consolidated: Mapping[Tensor, dict[str, Tensor]] | None = None  # until the state changes
    _has_stepped = False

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
        self._binding = Binding(defaults.checked, compile, process_group)
        self._began_frozen = {}
        for is_matrix in True, False:  # so that an option is checked even if no group takes it
            defaults.complete({"use_muon": is_matrix} | as_group({}), "the optimizer")
        shared = {key: matrix[key] for key in ("lr", "momentum", "weight_decay")}
        if isinstance(params, nn.Module):
            self._owners = Owners(params)
            params = (
                split_groups(route(params), {}, {}) if self.rule.entrywise else param_groups(params)
            )
        super().__init__(params, shared)  # type: ignore[arg-type]
        matrices = [p for p in self._matrices() if not is_frozen(p)]
        if not matrices:
            raise ValueError(
                f"None of the parameters is a matrix. Give {type(self).__name__} the model in "
                "place of its parameters, so that it can find the blocks inside flat weights."
            )
        if compile:
            require_compiler(matrices[0].device)
        self._tell(f"{type(self).__name__} {Plan(tuple(self._trained().values())).summary()}")

    def _tell(self, text: str, level: int = logging.INFO) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            logger.log(level, text)

    def _trained(self) -> Entries:
        waiting = self._binding.waiting
        return {p: x for p, x in entries_of(*self.param_groups).items() if p not in waiting}

    def _before_first_step(self) -> None:
        """For a subclass to set options that follow from the weights."""

    def _begin(self, states: Mapping[Tensor, Mapping[str, Tensor]]) -> None:
        """For a subclass to edit the first state of parameters that have not yet had a step."""

    def _matrices(self) -> BlocksOf:
        """Of the frozen parameters too."""
        return {p: x.blocks for p, x in entries_of(*self.param_groups).items() if x.blocks}

    def _names(self) -> dict[Tensor, str]:
        return self._began_frozen | {p: x.name for p, x in entries_of(*self.param_groups).items()}

    def _admit(self) -> None:
        """Let those that were frozen or lazy take part, once they can train."""
        if not (ready := set(filter(can_train, self._binding.waiting))):
            return
        entries = entries_of(*self.param_groups)
        for p in ready:
            if p not in entries:
                raise ValueError(
                    f"{self._began_frozen[p]} is no longer frozen, and the state that was loaded "
                    "has no group with its options. Give it one with add_param_group."
                )
            check_entry(entries[p])
        for group in self.param_groups:  # with the shapes that lazy ones now have
            group["plan"] = as_group(entries_of(group))["plan"]
        self._binding.waiting -= ready

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        self._admit()
        longest = {p: x.get("max_side", math.inf) for x in self.param_groups for p in x["params"]}
        entries = self._trained()
        remarks = {x.name: remark(x, self.rule, longest[p]) for p, x in entries.items()}
        return Plan(tuple(entries.values()), remarks)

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
        return update_sizes(self._stepper(is_for_a_step=False), self._trained(), self.rule)

    def add_param_group(self, param_group: Group) -> None:
        """Without `use_muon`, a group is split into its 2-D parameters and the rest."""
        defaults, binding, first = self._defaults, self._binding, len(self.param_groups)
        held, elements = {p for group in self.param_groups for p in group["params"]}, ()
        planned = with_plan(param_group, len(held - binding.waiting), defaults.may_be_sharded)
        for group in planned:
            for_auto = group.pop(FOR_AUTO, None)
            if for_auto and self.rule.entrywise:
                group["plan"], elements = for_auto
            if self._sized:
                defaults.matrix.update(defaults.for_the_size_of(group, self._sized))
                self.defaults["lr"] = defaults.matrix["lr"]
        groups = [defaults.complete(x, f"group {first + k}") for k, x in enumerate(planned)]
        added = entries_of(*groups)
        for p, entry in added.items():
            if (p in held and p not in self._began_frozen) or not p.is_leaf:
                problem = "is already in another group" if p in held else "is not a leaf tensor"
                raise ValueError(f"{entry.name} {problem}. Remove it from this one.")
            if can_train(p):
                check_entry(entry)

        for group in (x for x in self.param_groups if not added.keys().isdisjoint(x["params"])):
            group.update(as_group({p: x for p, x in entries_of(group).items() if p not in added}))
        self.param_groups += map(binding.watch, groups)
        frozen = {p: entry.name for p, entry in added.items() if not can_train(p)}
        self._began_frozen = {
            p: x for p, x in self._began_frozen.items() if p not in added
        } | frozen
        binding.waiting = binding.waiting.difference(added).union(frozen)
        defaults.elements[:] = elements or defaults.elements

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
        self._admit()
        self._consolidated = None
        with torch.no_grad():
            stepper = self._stepper()
            # No sooner, since the plan says what was found of the weights.
            if not self._has_stepped and logger.isEnabledFor(logging.DEBUG):
                self._tell(f"The plan of {type(self).__name__}:\n{self.plan}", logging.DEBUG)
            self._has_stepped = True
            self._binding.rate_check.check(stepper)
            gradients = stepper.gradients()
            if grad_scale is not None:
                unscale(gradients, grad_scale)
            groups, keeping = self.param_groups, self._keeping
            with keeping.around_a_step(stepper.state) if keeping else nullcontext():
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
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of the same model and selection. Any other changes nothing, and raises."""
        saved, binding, defaults = dict(state_dict), self._binding, self._defaults
        self._admit()
        for hook in self._hooks_before_load():
            saved = hook(self, saved) or saved
        saved = upgraded(saved, self.param_groups)
        owns, count = self._arranged_as(saved["param_groups"]), len(self.param_groups)
        state: dict[Tensor, Any] = {}
        groups, rates = [], []
        for own, stored in zip(owns, saved["param_groups"], strict=True):
            group = {**own, **stored, **as_group(entries_of(own))}
            group.pop("keep", None)
            if "e3nn_reshaping" in own:  # a checkpoint may have turned its keys into text
                group["e3nn_reshaping"] = own["e3nn_reshaping"]
            rule = defaults.rule_of(group, "a saved group")
            for key, option in defaults.readable(rule).items():
                if isinstance(group.get(key), Tensor):
                    group[key] = group[key].item()
                if isinstance(own.get(key), Tensor):  # a captured step points to it
                    option.check(key, group[key], "a saved group")
                    rates.append((own[key], group[key]))
                    group[key] = own[key]
            groups.append(group)
            # An older state lacks the last ones, which were frozen.
            pairs = zip(group["params"], stored["params"], strict=False)
            state |= {p: saved["state"][key] for p, key in pairs if saved["state"].get(key)}
        waiting, names = self._began_frozen.keys() - state.keys(), self._names()
        new = binding.build(groups, state, waiting, "saved group")
        for p, found in state.items():
            loading.check_tensors(names[p], found, new.state.get(p, {}))
        old = binding.stepper
        if old and old.is_captured and old.fixed_in_a_capture() != new.fixed_in_a_capture():
            raise RuntimeError(f"A captured step cannot follow this state's options. {RECAPTURE}")
        keeping = self._stored_keeping(saved, is_captured=bool(old and old.is_captured))

        self._keeping, self._consolidated = keeping, None
        if self._keep and keeping:  # so that its drift goes on from the same start
            self._keep.state = keeping.state
        self.param_groups[:], binding.waiting = owns, waiting
        binding.bind(new, self.param_groups, groups, state)
        # An empty state is measured anew at the first step.
        self._take_state(is_stale=not state)
        if len(groups) != count:
            fit_schedulers(self, count)
        for tensor, value in rates:
            tensor.detach().fill_(value)
        for hook in self._hooks_after_load():
            hook(self)

    def _arranged_as(self, stored: list[Group]) -> list[Group]:
        """The groups that go on from the stored ones: its own, unless the routings differ."""
        groups = self.param_groups
        if not (why := loading.first_difference(stored, groups)):
            return list(groups)
        if all(group["routing"] == ROUTING for group in (*stored, *groups)):
            raise loading.refusal(why)
        return adopted(stored, groups, self._began_frozen)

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
            "_began_frozen": self._began_frozen,
            "_waiting": list(self._binding.waiting),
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
        self._binding = Binding(self._defaults.checked, state["_compile"])
        self._began_frozen, self._binding.waiting = state["_began_frozen"], set(state["_waiting"])
        self._keeping = Keeping(*state["_keeping"]) if "_keeping" in state else None
        groups = [self._binding.watch(group) for group in groups]
        tensors = defaultdict(dict, state["state"])
        super().__setstate__(
            {"defaults": state["defaults"], "state": tensors, "param_groups": groups}
        )


def _with_plain_counters(group: Group) -> Group:
    return {**group, **{key: kind(group[key]) for key, kind in COUNTERS.items()}}
