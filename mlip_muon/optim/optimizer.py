"""torch's contract, for any rule."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlip_muon.compiler import require_compiler
from mlip_muon.optim import _torch, saved_state
from mlip_muon.optim.arguments import declare_arguments
from mlip_muon.optim.binding import RECAPTURE, Binding
from mlip_muon.optim.defaults import FORMAT, Defaults
from mlip_muon.optim.engine.dials import CLOCK
from mlip_muon.optim.engine.parts import detailed_plan
from mlip_muon.optim.engine.sizes import update_sizes
from mlip_muon.optim.engine.stepper import Stepper
from mlip_muon.optim.groups import Group, param_groups, split_groups, with_plan
from mlip_muon.optim.notes import Note, without_notes
from mlip_muon.optim.roster import Roster
from mlip_muon.optim.rules.adamw import ADAMW
from mlip_muon.optim.rules.options import plain
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.structure.plan import Entry, Plan
from mlip_muon.optim.structure.routing import route

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

logger = logging.getLogger("mlip_muon")


class BlockOptimizer(_torch.Optimizer):
    """One matrix rule on the blocks of a plan, and an elementwise rule on the rest.

    `class New(BlockOptimizer, rule=RULE)` takes its arguments, and their part of the docstring,
    from the rule's options.
    """

    rule: ClassVar[Rule]
    _homeless: list[Note]  # of groups that are all frozen, until there is one to take them in
    adamw_defaults: ClassVar[dict[str, Any]] = {}  # where they are not AdamW's own

    def __init_subclass__(cls, rule: Rule | None = None) -> None:
        if rule:
            cls.rule = rule
            declare_arguments(cls, rule, BlockOptimizer.__init__)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        *,
        adam: Mapping[str, Any] | None = None,
        compile: bool = False,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        matrix = self.rule.options.defaults() | plain(options) | plain({"lr": lr})
        defaults = Defaults(self.rule, matrix, plain(adam or {}), self.adamw_defaults)
        if process_group is not None and not isinstance(
            process_group, torch.distributed.ProcessGroup
        ):
            raise TypeError(
                f"process_group is {process_group!r}. Give one, such as "
                "torch.distributed.group.WORLD."
            )
        self._binding = Binding(defaults, compile, process_group)
        self._roster, self._homeless = Roster(), []
        for is_matrix in True, False:  # so that an option is checked even if no group takes it
            defaults.complete({"use_muon": is_matrix}, "the optimizer")
        shared = {key: matrix[key] for key in ("lr", "momentum", "weight_decay")}
        if isinstance(params, nn.Module):
            params = (
                split_groups(route(params), {}, {}) if self.rule.unblocked else param_groups(params)
            )
        super().__init__(params, shared)  # type: ignore[arg-type]
        matrices = self._matrices()
        if not matrices:
            raise ValueError(
                f"None of the parameters is a matrix. Give {type(self).__name__} the model in "
                "place of its parameters, so that it can find the blocks inside flat weights."
            )
        self._measure()
        if compile:
            require_compiler(matrices[0].device)
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            logger.info("%s plan:\n%s", type(self).__name__, self.plan)

    def _measure(self) -> None:
        """For a subclass to set options that follow from the weights, once the groups are made."""

    def _matrices(self) -> list[Tensor]:
        pairs = [x for g in self.param_groups for x in zip(g["params"], g["plan"], strict=True)]
        return [p for p, fields in pairs if Entry.from_plain(fields).blocks]

    @property
    def plan(self) -> Plan:
        """What this optimizer does with each parameter, and why."""
        self._roster.admit(self.param_groups)
        members = []
        for group in self.param_groups:
            options = self.rule.options.read(self._binding.defaults.matrix | group)
            for entry in map(Entry.from_plain, group["plan"]):
                rule = self.rule.for_blocks(bool(entry.blocks))
                members.append((entry, rule if rule.name == entry.rule else ADAMW, options))
        return detailed_plan(members, has_size=self.rule.by_element)

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped, as a scalar on the parameters' device."""
        return torch.as_tensor(self.param_groups[0]["skipped"]).to(torch.int64)

    @property
    def rates_in_use(self) -> list[float]:
        """Each group's rate in the last step, after `lr_ratio` and annealing; or in the first."""
        groups = self.param_groups
        return [float(x["rate_in_use"]) if x["steps"] else saved_state.next_rate(x) for x in groups]

    @torch.no_grad()
    def update_sizes(self) -> dict[str, Tensor]:
        """‖last update‖ / ‖weights‖ of each block, without weight decay, by parameter name."""
        return update_sizes(self._stepper())

    def add_param_group(self, param_group: Group) -> None:
        """Without `use_muon`, a group is split into its 2-D parameters and the rest."""
        held = {p for group in self.param_groups for p in group["params"]}
        defaults, roster, first = self._binding.defaults, self._roster, len(self.param_groups)
        whole = self.rule.unblocked is not None
        planned = with_plan(param_group, len(held), self._binding.process_group is not None)
        pairs = [without_notes(group, whole) for group in planned]
        homeless = [note for group, its in pairs if "use_muon" not in group for note in its]
        pairs = [(group, its) for group, its in pairs if "use_muon" in group]
        groups = [defaults.complete(x, f"group {first + k}") for k, (x, _) in enumerate(pairs)]
        for group in groups:
            for p, entry in zip(group["params"], group["plan"], strict=True):
                if (p in held and p not in roster.seats) or not p.is_leaf:
                    problem = "is already in another group" if p in held else "is not a leaf tensor"
                    raise ValueError(f"{entry[0]} {problem}. Remove it from this one.")
        for group, (_, notes) in zip(groups, pairs, strict=True):
            for p in (p for p in group["params"] if p in roster.seats):
                roster.release(p, self.param_groups)
            self.param_groups.append(self._binding.watch(group))
            roster.enter(notes, self.param_groups, len(self.param_groups) - 1, defaults)
        self._homeless += homeless
        if self.param_groups:
            roster.enter(self._homeless, self.param_groups, 0, defaults)
            self._homeless.clear()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._roster.admit(self.param_groups)
        super().zero_grad(set_to_none)

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, skip: bool | Tensor = False
    ) -> Any:
        """Take one step, unless a gradient is not finite or `skip`, a bool or a scalar, is true."""
        loss = None
        if closure is not None:  # first: Lightning clips the gradients in it
            with torch.enable_grad():
                loss = closure()
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        # `GradScaler.unscale_` has passed over a parameter that was not yet in a group.
        if found_inf is None or grad_scale is not None:
            self._roster.admit(self.param_groups)
        with torch.no_grad():
            stepper = self._stepper()
            self._binding.lookout.check(stepper)
            calls = [group["calls"] for group in self.param_groups]
            stepper.step(stepper.gradients(), calls, (skip, found_inf), grad_scale)
        for group in self.param_groups:
            dict.update(group, calls=group["calls"] + 1)  # it is no edit of the user's
        self._binding.publish_new()
        return loss

    def _stepper(self) -> Stepper:
        stepper = self._binding.current(self.param_groups, self.state)
        self.state = self._binding.state
        return stepper

    def state_dict(self) -> dict[str, Any]:
        self._roster.admit(self.param_groups)
        saved = super().state_dict()
        saved["state"] = {key: dict(state) for key, state in saved["state"].items() if state}
        groups = saved["param_groups"]
        for group in groups:
            group.update({key: kind(group[key]) for key, kind in CLOCK.items()})
        counts = {"calls": groups[0]["calls"], "skipped": self.skipped_steps}
        counts["travel"] = [group["travel"] for group in groups]
        return saved | {"mlip_muon": {"format": FORMAT, **counts}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of the same model and selection. Any other changes nothing, and raises."""
        saved, binding, roster = dict(state_dict), self._binding, self._roster
        for hook in self._hooks_before_load():
            saved = hook(self, saved) or saved
        saved = saved_state.upgraded(saved, self.param_groups)
        places = saved_state.arranged(saved["param_groups"], self.param_groups, roster)
        groups, state, names, rates = [], {}, {}, []
        for own, stored, place in zip(
            self.param_groups, saved["param_groups"], places, strict=True
        ):
            group = {**own, **stored, **place}
            if "e3nn_reshaping" in own:  # a checkpoint may have turned its keys into text
                group["e3nn_reshaping"] = own["e3nn_reshaping"]
            rule = binding.defaults.rule_of(own, "a group")
            for key, option in binding.defaults.readable(rule).items():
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
            saved_state.check_tensors(names[p], found, new.state[p])
        old = binding.stepper
        if old and old.is_captured and old.frozen_in_a_capture() != new.frozen_in_a_capture():
            raise RuntimeError(f"A captured step cannot follow this state's options. {RECAPTURE}")

        binding.bind(new, self.param_groups, groups, state)
        self.state = binding.state
        roster.waiting = [p for p in roster.seats if p not in new.state]
        for tensor, value in rates:
            tensor.detach().fill_(value)
        for hook in self._hooks_after_load():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        """Built-in types and tensors alone, so that a pickle outlives the layout of our modules."""
        if self._binding.process_group:
            raise TypeError(
                "This optimizer holds one process's share of the state, so a copy would lack the "
                "others. Save it with torch.distributed.checkpoint."
            )
        clocks = [{key: kind(x[key]) for key, kind in CLOCK.items()} for x in self.param_groups]
        return {
            "defaults": self.defaults,
            "state": {p: dict(state) for p, state in self.state.items()},
            "param_groups": [{**x, **y} for x, y in zip(self.param_groups, clocks, strict=True)],
            "_defaults": (self.rule.name, *self._binding.defaults[1:]),
            "_compile": self._binding.compile,
            "_roster": vars(self._roster),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        groups, (_, matrix, *rest) = state["param_groups"], state["_defaults"]
        if "_calls" in state:  # before format 4
            counts = {"calls": state["_calls"], "skipped": state["_skipped"]}
            travel = getattr(state.get("_annealing"), "_travel", {})
            counts["travel"] = [travel.get(index, 0.0) for index in range(len(groups))]
            groups = saved_state.upgraded_groups(groups, counts)
        groups, tensors = saved_state.in_eigenbases(groups, state["state"])
        matrix = {key: matrix.get(key, groups[0].get(key)) for key in self.rule.options.declared()}
        self._binding = Binding(Defaults(self.rule, matrix, *rest), state["_compile"])
        self._roster, self._homeless = Roster(**state.get("_roster", {})), []
        super().__setstate__(
            {
                "defaults": state["defaults"],
                "state": defaultdict(dict, tensors),
                "param_groups": [self._binding.watch(group) for group in groups],
            }
        )
