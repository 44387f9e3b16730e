"""One step of all groups: it is taken by all of them, or by none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import Option
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.stepping.driver import Driver, Gradients
from mlip_muon.optim.stepping.flat import alike, present
from mlip_muon.optim.stepping.schedule import COMMON, Schedule
from mlip_muon.optim.structure.plan import Entries, Entry


class CheckedGroup(NamedTuple):
    """A group's rule, the values of its options, and those of its parameters that train."""

    rule: type[Rule[Any]]
    values: dict[str, Any]
    entries: Entries
    options: Mapping[str, Option]  # those that an edit of the group may change

    def scheduled(self) -> dict[str, Any]:
        own = [key for key, x in self.rule.options_type.declared().items() if x.scheduled]
        return {key: self.values[key] for key in (*COMMON, *own) if key in self.values}

    def on_host(self) -> list[Any]:
        """The values that may change from step to step, but not within a captured graph."""
        options = self.rule.options_type.read(self.values)
        return [getattr(options, key) for key, x in options.declared().items() if x.on_host]

    def structure(self) -> Any:
        """What a `Stepper` is built for. All else it can follow."""
        declared = self.rule.options_type.declared()
        fixed = [self.values[key] for key, x in declared.items() if not (x.scheduled or x.on_host)]
        places = [(id(p), p.device, p.dtype, entry.blocks) for p, entry in self.entries.items()]
        return self.rule.name, fixed, places, self.values["elements"]


def _update(drivers: list[Driver]) -> None:
    for driver in drivers:
        driver.update()


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


class Stepper:
    """A group's index is its row in the schedule.

    Attributes:
        state: Each parameter's views of the state.
        is_captured: Whether the last step went into a CUDA graph.
    """

    def __init__(
        self,
        checked: Sequence[CheckedGroup],
        groups: Sequence[Mapping[str, Any]],
        compile: bool | None,
        device: torch.device | None = None,
    ) -> None:
        self.checked, self.is_captured = checked, False
        self.structure = [x.structure() for x in checked]
        devices = (p.device for x in checked for p in x.entries)
        self.device = device or next(devices, torch.device("cpu"))
        self.schedule = Schedule([x.scheduled() for x in checked], groups, self.device)
        self.drivers: list[tuple[int, Driver]] = []
        for row, (rule, values, entries, _) in enumerate(checked):
            rules = {p: rule.for_blocks(bool(entry.blocks)) for p, entry in entries.items()}
            for params in alike(entries):
                for its_rule in dict.fromkeys(rules[p] for p in params):
                    own = {p: entries[p] for p in params if rules[p] is its_rule}
                    self.drivers.append((row, Driver(its_rule, own, values, self.schedule.names)))
        self.state = {
            p: state
            for _, x in self.drivers
            for p, state in zip(x.params, x.blocks.stored, strict=True)
        }
        plain = [(row, x) for row, x in self.drivers if compile is False or not x.rule.use_kernel()]
        self._compiled = [x for row, x in plain if compile and not checked[row].on_host()]
        self._eager = [x for _, x in self.drivers if x not in self._compiled]
        self._update: Callable[[list[Driver]], None] = _update
        if self._compiled:
            # A code object of its own, or all optimizers would share one limit on recompiling.
            function = FunctionType(_update.__code__.replace(), _update.__globals__)
            # Kernels that do not wait for each other, as those of two batches, share a launch.
            options: Any = {"combo_kernels": self.device.type == "cuda"}
            self._update = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def can_follow(self, row: int, key: str, value: Any) -> bool:
        """Whether a new value of this option needs no new `Stepper`, nor a new capture."""
        option = self.checked[row].rule.options_type.declared().get(key)
        if option.scheduled if option else key in COMMON:
            is_linked = isinstance(value, Tensor) or (row, key) in self.schedule.linked
            return not (self.is_captured and is_linked)
        return not self.is_captured and (not option or option.on_host)

    def follow(self, row: int, key: str, value: Any) -> None:
        """At once, and not in the next step, which may be the replay of a captured one."""
        self.checked[row].values[key] = value
        if key in self.checked[row].scheduled():
            self.schedule.write(row, key, value)
        else:
            self._read_options()

    def _read_options(self) -> None:
        for row, driver in self.drivers:
            if driver not in self._compiled:
                values = self.checked[row].values
                driver.rule.options = driver.options_from(type(driver.rule), values)

    def continue_from(self, other: "Stepper") -> None:
        """Take the state and options of one with the same structure, into the same memory."""
        for p, state in self.state.items():
            for key, tensor in state.items():
                tensor.copy_(other.state[p][key])
        self.schedule.continue_from(other.schedule)
        self.checked = other.checked
        self._read_options()

    def fixed_in_a_capture(self) -> Any:
        linked = {key: id(x) for key, x in self.schedule.linked.items()}
        return self.structure, [x.on_host() for x in self.checked], linked

    def gradients(self) -> list[Gradients]:
        return [checked_gradients(zip(x.params, x.entries, strict=True)) for _, x in self.drivers]

    def step(self, gradients: list[Gradients], calls: Sequence[int], skips: Sequence[Any]) -> None:
        """`calls` counts each group's earlier steps. Any of `skips` may be a tensor."""
        self.is_captured = is_capturing()
        if self.is_captured and any(x.device != self.device for x in self.schedule.linked.values()):
            raise RuntimeError(
                f"An option is a tensor that is not on {self.device}, which a captured step "
                "cannot follow. Give it as a number, or move it there."
            )
        work = [(*pair, grads) for pair, grads in zip(self.drivers, gradients, strict=True)]
        with _torch.full_precision(self.device):
            ok = self.is_sound([driver.load(grads) for _, driver, grads in work], skips)
            self.schedule.begin(ok)
            idle = [tensor for _, driver, grads in work for tensor in driver.idle_state(grads)]
            kept = [*_torch.products(idle, True)] if idle else []
            for row, driver in self.drivers:
                driver.begin(self.schedule.rows[row], ok)
            self._update(self._compiled)
            _update(self._eager)
            for row, driver, grads in work:
                driver.refresh(None if self.is_captured else calls[row])
                self.write(row, present(driver.params, grads), present(driver.views, grads))
            if idle:
                _torch.copy_all(idle, kept)
            self.schedule.end()

    def is_sound(self, sizes: Sequence[Tensor], skips: Sequence[Any]) -> Tensor:
        """A scalar: whether all `sizes` are finite, the options in range, and no skip is asked."""
        stacked = torch.stack([x.to(self.device) for x in sizes or [torch.zeros(())]])
        ok = (stacked - stacked).any().logical_not_()  # `isfinite` takes more calls
        if self.schedule.linked:
            ok &= self.schedule.read_linked()
        for skip in skips:
            if isinstance(skip, Tensor):
                ok &= skip.to(self.device).reshape(()).logical_not()
            elif skip:
                ok.zero_()
        return ok

    def write(self, row: int, params: list[Tensor], changes: list[Tensor]) -> None:
        """Decay the weights, and add their changes."""
        if not params:
            return
        rule, values, *_ = self.checked[row]
        is_known = not self.is_captured and (row, "weight_decay") not in self.schedule.linked
        if rule.decay_rate and (not is_known or values["weight_decay"]):
            now = dict(zip(self.schedule.names, self.schedule.rows[row], strict=True))
            factor = 1 - now["rate"] * now["weight_decay"] * rule.decay_rate
            _torch.multiply_all(params, factor.to(params[0]))
        _torch.add_all(params, changes)

    def squared_norms(self) -> dict[tuple[Tensor, int], Tensor]:
        """As `Driver.squared_norms`, [2, count] for each parameter and number of a part."""
        return {
            (driver.params[member.parameter], member.order): squares
            for _, driver in self.drivers
            if driver.blocks.members
            for member, squares in driver.blocks.by_member(driver.squared_norms())
        }


def checked_gradients(members: Iterable[tuple[Tensor, Entry]]) -> Gradients:
    grads = []
    for p, entry in members:
        grads.append(grad := p.grad)
        if grad is not None and grad.layout != torch.strided:
            raise ValueError(f"{entry.name} has a sparse gradient. Give its layer sparse=False.")
    return grads


def unscale(gradients: list[Gradients], grad_scale: Tensor) -> None:
    """In place, as `GradScaler` does for an optimizer that waits for the device."""
    factor = grad_scale.double().reciprocal().float().reshape(())
    for grads in gradients:
        if given := present(grads, grads):
            _torch.multiply_all(given, factor.to(given[0]))
