"""Keep the stepper in step with `param_groups` and `state`, which users and schedulers edit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim.stepping.consolidation import whole_state
from mlip_muon.optim.stepping.schedule import COUNTERS, SQUARED_RATES
from mlip_muon.optim.stepping.sharing import SharedStepper
from mlip_muon.optim.stepping.sizes import RateCheck
from mlip_muon.optim.stepping.stepper import CheckedGroup, Stepper, is_capturing
from mlip_muon.optim.stepping.watched import Watched, WatchedState

Group = dict[str, Any]
States = Mapping[Tensor, Mapping[str, Any]]
STRUCTURE = (None, "params", "plan", "rule", "use_muon", *COUNTERS)  # as stored
RECAPTURE = "To change it, take a step that is not captured, make the change, and capture again."


class Binding:
    """The state's tensors, and the groups' counters, are views of the stepper's memory.

    A scheduled option is written through to the device when it is set. After any other edit, the
    stepper is built anew from what the groups and the state then hold.

    Args:
        check: Takes a group, its name for a message, and the parameters to leave out.

    Attributes:
        waiting: Frozen and lazy parameters that have never trained. They cost no memory or work.
    """

    def __init__(
        self,
        check: Callable[[Group, str, set[Tensor]], CheckedGroup],
        compile: bool | None,
        process_group: Any = None,
    ) -> None:
        self.check, self.compile, self.process_group = check, compile, process_group
        self.stepper: Stepper | None = None
        self.state: Any = None
        self.rate_check, self.is_stale = RateCheck(), False
        self._groups: list[Group] = []
        self._places: Any = None
        self.stateless: list[Tensor] = []
        self.waiting: set[Tensor] = set()

    def current(self, groups: list[Group], state: States) -> Stepper:
        """`self.state` is the optimizer's state from now on. `groups` is changed in place."""
        has_moved = _places(groups, self.waiting) != self._places
        if self.stepper is None or self.is_stale or has_moved or state is not self.state:
            if is_capturing():
                raise RuntimeError(
                    "Before it is captured, the optimizer must take a step with the same "
                    "parameters and options."
                )
            afresh = {"calls": 0, "steps": 0, SQUARED_RATES: 0.0}
            had_state = self.stepper and len(self.stateless) < len(self.stepper.state)
            is_cleared = had_state and not any(state.values())
            given = [{**group, **afresh} for group in groups] if is_cleared else groups
            if self.process_group and any(state.values()) and has_moved:
                state = whole_state(groups, state, self.process_group)  # tiles may change hands
            self.bind(self.build(given, state, self.waiting), groups, given, state)
        assert self.stepper
        return self.stepper

    @torch.no_grad()
    def build(
        self, groups: list[Group], state: States, waiting: set[Tensor], where: str = "group"
    ) -> Stepper:
        """Check the groups, and start a stepper from them. It changes nothing."""
        checked = [self.check(x, f"{where} {k}", waiting) for k, x in enumerate(groups)]
        given = checked, groups, self.compile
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
    def bind(self, new: Stepper, groups: list[Group], given: list[Group], state: States) -> None:
        """Go on with a stepper that was built from `given` and `state`. `groups` become those."""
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
        self._groups, self._places = list(groups), _places(groups, self.waiting)
        self.is_stale = False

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
        option, where = stepper.checked[index].options.get(key), f"group {index}"
        if option is None:
            self.is_stale |= key in STRUCTURE
            return
        try:
            option.check(key, value, where, read=False)
        except ValueError:
            if stepper.is_captured:
                raise
            self.is_stale = True  # the next step reports it, unless it is corrected first
            return
        if stepper.can_follow(index, key, value):
            stepper.follow(index, key, value)
        elif not stepper.is_captured:
            self.is_stale = True
        elif isinstance(value, Tensor) or isinstance(old := group.get(key), Tensor) or old != value:
            hint = "Give the scheduler cycle_momentum=False. " * (key == "momentum")
            raise RuntimeError(f"A captured step cannot follow {key} of {where}. {hint}{RECAPTURE}")


def _places(groups: list[Group], waiting: set[Tensor]) -> Any:
    places = [(id(x), [(id(p), p.device, p.dtype) for p in x["params"]]) for x in groups]
    return places, len(waiting)
