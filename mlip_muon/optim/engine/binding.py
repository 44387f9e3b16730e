"""Keep the engine in step with `param_groups` and `state`, which users and schedulers edit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.engine.consolidation import whole_state
from mlip_muon.optim.engine.schedule import COUNTERS, SQUARED_RATES
from mlip_muon.optim.engine.sharing import SharedStepper
from mlip_muon.optim.engine.sizes import RateCheck
from mlip_muon.optim.engine.stepper import Stepper, Subgroup, is_capturing
from mlip_muon.optim.engine.watched import Watched, WatchedState

Group = dict[str, Any]
State = Mapping[Tensor, Mapping[str, Any]]
STRUCTURE = (None, "params", "plan", "rule", "use_muon", "guests", *COUNTERS)  # as stored
RECAPTURE = "To change it, take a step that is not captured, make the change, and capture again."


class Binding:
    """The state's tensors, and the groups' counters, are views of the engine's memory.

    A scheduled option is written through to the device when it is set. After any other edit, the
    engine is built anew from what the groups and the state then hold.

    Args:
        subgroups: Checks the groups, which its second argument names, and splits them.
    """

    def __init__(
        self,
        subgroups: Callable[[list[Group], str], list[Subgroup]],
        compile: bool | None,
        process_group: Any = None,
    ) -> None:
        self.subgroups, self.compile, self.process_group = subgroups, compile, process_group
        self.stepper: Stepper | None = None
        self.state: Any = None
        self.rate_check, self.is_stale = RateCheck(), False
        self._groups: list[Group] = []
        self._places: Any = None
        self.stateless: list[Tensor] = []

    def current(self, groups: list[Group], state: State) -> Stepper:
        """`self.state` is the optimizer's state from now on. `groups` is changed in place."""
        is_same = state is self.state and _places(groups) == self._places
        if self.stepper is None or self.is_stale or not is_same:
            if is_capturing():
                raise RuntimeError(
                    "Before it is captured, the optimizer must take a step with the same "
                    "parameters and options."
                )
            afresh = {"calls": 0, "steps": 0, SQUARED_RATES: 0.0}
            had_state = self.stepper and len(self.stateless) < len(self.stepper.state)
            is_cleared = had_state and not any(state.values())
            given = [{**group, **afresh} for group in groups] if is_cleared else groups
            if self.process_group and any(state.values()) and _places(groups) != self._places:
                state = whole_state(groups, state, self.process_group)  # tiles may change hands
            self.bind(self.build(given, state), groups, given, state)
        assert self.stepper
        return self.stepper

    @torch.no_grad()
    def build(self, groups: list[Group], state: State, where: str = "group") -> Stepper:
        """Check the groups, and start an engine from them. It changes nothing."""
        given = self.subgroups(groups, where), groups, self.compile
        stepper = (
            SharedStepper(*given, self.process_group) if self.process_group else Stepper(*given)
        )
        # What an edited option adds, such as a longer side's basis, starts afresh.
        for p, own in stepper.state.items():
            for key, value in state.get(p, {}).items():
                if key in own and getattr(value, "shape", None) == own[key].shape:
                    own[key].copy_(value)
        return stepper

    @torch.no_grad()
    def bind(self, new: Stepper, groups: list[Group], given: list[Group], state: State) -> None:
        """Go on with an engine that was built from `given` and `state`. `groups` become those."""
        if self.stepper and self.stepper.structure == new.structure:
            self.stepper.continue_from(new)  # a compiled or captured step stays valid
        else:
            self.stepper = new
        for index, counters in enumerate(self.stepper.schedule.counters):
            dict.update(groups[index], {**given[index], **counters})
            groups[index] = self.watch(groups[index])
        self.state, self.stateless = WatchedState((), self._state_is_edited), [*self.stepper.state]
        self.publish(lambda p: bool(state.get(p)))
        self.rate_check.measure(self.stepper)
        self._groups, self._places, self.is_stale = list(groups), _places(groups), False

    def watch(self, group: Group) -> Group:
        is_ours = isinstance(group, Watched) and group.listener() == self._group_is_edited
        return group if is_ours else Watched(group, self._group_is_edited)

    def publish(self, has_state: Callable[[Tensor], bool]) -> None:
        """As in torch, a parameter's state appears with its first gradient."""
        assert self.stepper
        for p in filter(has_state, self.stateless):
            dict.__setitem__(self.state, p, Watched(self.stepper.state[p], self._state_is_edited))
        self.stateless = [p for p in self.stateless if not has_state(p)]

    def _state_is_edited(self, *_: Any) -> None:
        self.is_stale = True

    def _group_is_edited(self, group: Group, key: Any, value: Any) -> None:
        stepper = self.stepper
        index = next((k for k, known in enumerate(self._groups) if known is group), None)
        if stepper is None or index is None:
            return
        option, where = stepper.subgroups[index].options.get(key), f"group {index}"
        if option is None:
            self.is_stale |= key in STRUCTURE
            return
        rows = [k for k, x in enumerate(stepper.subgroups) if x.group == index]
        rows = rows if key == "lr" else [index]
        try:
            option.check(key, value, where, read=False)
        except ValueError:
            if stepper.is_captured:
                raise
            self.is_stale = True  # the next step reports it, unless it is corrected first
            return
        if all(stepper.can_follow(row, key, value) for row in rows):
            for row in rows:
                stepper.follow(row, key, value)
        elif not stepper.is_captured:
            self.is_stale = True
        elif isinstance(value, Tensor) or isinstance(old := group.get(key), Tensor) or old != value:
            hint = "Give the scheduler cycle_momentum=False. " * (key == "momentum")
            raise RuntimeError(f"A captured step cannot follow {key} of {where}. {hint}{RECAPTURE}")


def _places(groups: list[Group]) -> Any:
    return [(id(group), [(id(p), p.device, p.dtype) for p in group["params"]]) for group in groups]
