"""Keep the engine in step with `param_groups` and `state`, which users and schedulers edit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.defaults import FROM_THE_HOST, Defaults
from mlip_muon.optim.engine.sharing import SharedStepper
from mlip_muon.optim.engine.sizes import Lookout
from mlip_muon.optim.engine.stepper import Section, Stepper, is_capturing
from mlip_muon.optim.groups import Group, check_supported
from mlip_muon.optim.rules.options import Option
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.watched import Watched, WatchedState

State = Mapping[Tensor, Mapping[str, Any]]
STRUCTURE = (None, "params", "plan", "rule", "use_muon", "guests")
RECAPTURE = "To change it, take a step that is not captured, make the change, and capture again."


class Binding:
    """The state's tensors, and the groups' counts, are views of the engine's memory.

    A scheduled option is written through to the device when it is set. After any other edit, the
    engine is built anew from what the groups and the state then hold.
    """

    def __init__(self, defaults: Defaults, compile: bool, process_group: Any = None) -> None:
        self.defaults, self.compile, self.process_group = defaults, compile, process_group
        self.stepper: Stepper | None = None
        self.state: Any = None
        self._groups: list[Group] = []
        self._readable: list[dict[str, Option]] = []
        self.lookout = Lookout()
        self._places: Any = None
        self._stateless: list[Tensor] = []
        self._is_stale = False

    def current(self, groups: list[Group], state: State) -> Stepper:
        """`self.state` is the optimizer's state from now on. `groups` is changed in place."""
        is_same = state is self.state and _places(groups) == self._places
        if self.stepper is None or self._is_stale or not is_same:
            if is_capturing():
                raise RuntimeError(
                    "Before it is captured, the optimizer must take a step with the same "
                    "parameters and options."
                )
            afresh = {"calls": 0, "steps": 0, "travel": 0.0}
            had_state = self.stepper and len(self._stateless) < len(self.stepper.state)
            is_cleared = had_state and not any(state.values())
            given = [{**group, **afresh} for group in groups] if is_cleared else groups
            self.bind(self.build(given, state), groups, given, state)
        assert self.stepper
        return self.stepper

    @torch.no_grad()
    def build(self, groups: list[Group], state: State, where: str = "group") -> Stepper:
        """Check the groups, and start an engine from them. It changes nothing."""
        sections, guests = [], []
        for index, group in enumerate(groups):
            name = f"{where} {index}"
            entries = [Entry.from_plain(fields) for fields in group["plan"]]
            if [entry.shape for entry in entries] != [p.shape for p in group["params"]]:
                raise ValueError(
                    f"The parameters of {name} no longer match its plan. Add parameters with "
                    "add_param_group, and make a new optimizer for other shapes."
                )
            members = list(zip(group["params"], entries, strict=True))
            hosts = len(members) - len(group["guests"])
            sections.append(self._section(index, group, members[:hosts], name))
            visiting: dict[Any, list[tuple[Tensor, Entry]]] = {}
            for options, member in zip(group["guests"], members[hosts:], strict=True):
                visiting.setdefault(options, []).append(member)
            shared = {key: group[key] for key in FROM_THE_HOST if key in group}
            for options, its in visiting.items():
                guests.append(self._section(index, shared | dict(options), its, name))
        given = sections + guests, groups, self.compile
        stepper = (
            SharedStepper(*given, self.process_group) if self.process_group else Stepper(*given)
        )
        # What an edited option adds, such as a longer side's basis, starts afresh.
        for p, own in stepper.state.items():
            for key, value in state.get(p, {}).items():
                if key in own and getattr(value, "shape", None) == own[key].shape:
                    own[key].copy_(value)
        return stepper

    def _section(
        self, index: int, options: Group, members: list[tuple[Tensor, Entry]], where: str
    ) -> Section:
        rule = self.defaults.rule_of(options, where)
        for p, entry in members:
            check_supported(entry.name, p, self.process_group is not None)
            if entry.rule != rule.for_blocks(bool(entry.blocks)).name:
                raise ValueError(
                    f"rule of {where} cannot change from {entry.rule} to {rule.name}. Make a new "
                    "optimizer."
                )
        values = self.defaults.values(rule, options, where)
        return Section(index, rule, {"lr_ratio": options.get("lr_ratio", 1.0)} | values, members)

    @torch.no_grad()
    def bind(self, new: Stepper, groups: list[Group], given: list[Group], state: State) -> None:
        """Go on with an engine that was built from `given` and `state`. `groups` become those."""
        if self.stepper and self.stepper.structure == new.structure:
            self.stepper.continue_from(new)  # a compiled or captured step stays valid
        else:
            self.stepper = new
        for index, clock in enumerate(self.stepper.dials.clocks):
            dict.update(groups[index], {**given[index], **clock})
            groups[index] = self.watch(groups[index])
        self.state = WatchedState((), self._state_is_edited)
        self._stateless = list(self.stepper.state)
        self._publish(lambda p: bool(state.get(p)))
        self.lookout.survey(self.stepper)
        self._readable = [self.defaults.readable(section.rule) for section in new.sections]
        self._groups, self._places, self._is_stale = list(groups), _places(groups), False

    def watch(self, group: Group) -> Group:
        is_ours = isinstance(group, Watched) and group.reports_to(self._group_is_edited)
        return group if is_ours else Watched(group, self._group_is_edited)

    def publish_new(self) -> None:
        """As in torch, a parameter's state appears with its first gradient."""
        if self._stateless:
            self._publish(lambda p: p.grad is not None)

    def _publish(self, has_state: Callable[[Tensor], bool]) -> None:
        assert self.stepper
        for p in filter(has_state, self._stateless):
            dict.__setitem__(self.state, p, Watched(self.stepper.state[p], self._state_is_edited))
        self._stateless = [p for p in self._stateless if not has_state(p)]

    def _state_is_edited(self, *_: Any) -> None:
        self._is_stale = True

    def _group_is_edited(self, group: Group, key: Any, value: Any) -> None:
        stepper = self.stepper
        index = next((k for k, known in enumerate(self._groups) if known is group), None)
        if stepper is None or index is None:
            return
        option = self._readable[index].get(key)
        if option is None:
            self._is_stale |= key in STRUCTURE or key in stepper.dials.clocks[index]
            return
        rows = [index]
        if key == "lr":
            rows = [row for row, section in enumerate(stepper.sections) if section.group == index]
        where = f"group {index}"
        try:
            option.check(key, value, where, read=False)
        except ValueError:
            if stepper.is_captured:
                raise
            self._is_stale = True  # the next step reports it, unless it is corrected first
            return
        if all(stepper.can_follow(row, key, value) for row in rows):
            for row in rows:
                stepper.follow(row, key, value)
        elif not stepper.is_captured:
            self._is_stale = True
        elif _differ(group.get(key), value):
            hint = "Give the scheduler cycle_momentum=False. " * (key == "momentum")
            raise RuntimeError(f"A captured step cannot follow {key} of {where}. {hint}{RECAPTURE}")


def _differ(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) or isinstance(b, Tensor) or a != b


def _places(groups: list[Group]) -> Any:
    return [(id(group), [(id(p), p.device, p.dtype) for p in group["params"]]) for group in groups]
