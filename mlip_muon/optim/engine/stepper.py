"""One step of all groups: it is taken by all of them, or by none."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.engine.dials import COMMON, Dials
from mlip_muon.optim.engine.driver import Driver, Gradients
from mlip_muon.optim.engine.fused import FusedDriver
from mlip_muon.optim.rules.rule import Rule
from mlip_muon.optim.structure.plan import Entry


class Section(NamedTuple):
    """Parameters under one rule and one set of checked options."""

    group: int
    rule: Rule
    values: dict[str, Any]
    members: list[tuple[Tensor, Entry]]

    def dials(self) -> dict[str, Any]:
        declared = {} if self.rule.fused else self.rule.options.declared()
        own = [key for key, x in declared.items() if x.scheduled]
        return {key: self.values[key] for key in (*COMMON, *own) if key in self.values}

    def structure(self) -> Any:
        """What a `Stepper` is built for. All else it can follow."""
        declared = self.rule.options.declared()
        fixed = [self.values[key] for key, x in declared.items() if not x.scheduled]
        places = [(id(p), p.device, p.dtype, entry.blocks) for p, entry in self.members]
        return self.group, self.rule.name, fixed, places


def _advance(drivers: list[Driver]) -> None:
    for driver in drivers:
        driver.advance()


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


class Stepper:
    """The first sections are the groups' own, in their order. `clocks` are their counts so far.

    Attributes:
        state: Each parameter's views of the state.
        is_captured: Whether the last step went into a CUDA graph.
    """

    def __init__(
        self,
        sections: Sequence[Section],
        clocks: Sequence[Mapping[str, Any]],
        compile: bool,
        device: torch.device | None = None,
    ) -> None:
        self.sections, self.is_captured = sections, False
        self.device = device or next(p.device for section in sections for p, _ in section.members)
        rows, owners = [x.dials() for x in sections], [x.group for x in sections]
        self.dials = Dials(rows, clocks, owners, self.device)
        self.drivers: list[tuple[int, Driver | FusedDriver]] = []
        for row, (_, rule, values, members) in enumerate(sections):
            alike: dict[Any, list[tuple[Tensor, Entry]]] = {}
            for p, entry in members:
                alike.setdefault((bool(entry.blocks), p.device, p.dtype), []).append((p, entry))
            for (has_blocks, *_), pairs in alike.items():
                params, entries = [p for p, _ in pairs], [entry for _, entry in pairs]
                given = rule.for_blocks(has_blocks), params, entries, values
                cls = FusedDriver if rule.fused else Driver
                self.drivers.append((row, cls(*given, self.dials.names)))
        self.state = {
            p: state for _, x in self.drivers for p, state in zip(x.params, x.state, strict=True)
        }
        self.structure = [section.structure() for section in sections]
        self._advance: Callable[[list[Driver]], None] = _advance
        if compile:
            # A code object of its own, or all optimizers would share one limit on recompiling.
            function = FunctionType(_advance.__code__.replace(), _advance.__globals__)
            self._advance = torch.compile(function, fullgraph=True, dynamic=False)

    def can_follow(self, row: int, key: str, value: Any) -> bool:
        """Whether a new value of this option needs no new `Stepper`, nor a new capture."""
        section = self.sections[row]
        if self.dials.has(row, key):
            is_linked = isinstance(value, Tensor) or (row, key) in self.dials.linked
            return not (self.is_captured and is_linked)
        declared = section.rule.options.declared()
        is_fixed = key in declared and not declared[key].scheduled
        return bool(section.rule.fused) and not self.is_captured and not is_fixed

    def follow(self, row: int, key: str, value: Any) -> None:
        """At once, and not in the next step, which may be the replay of a captured one."""
        section = self.sections[row]
        section.values[key] = value
        if self.dials.has(row, key):
            self.dials.write(row, key, value)
            return
        for its_row, driver in self.drivers:
            if its_row == row:
                driver.options = section.rule.options.read(section.values)

    def continue_from(self, other: "Stepper") -> None:
        """Take the state and options of one with the same structure, into the same memory."""
        for p, state in self.state.items():
            for key, tensor in state.items():
                tensor.copy_(other.state[p][key])
        self.dials.continue_from(other.dials)
        self.sections = other.sections
        for (_, driver), (_, theirs) in zip(self.drivers, other.drivers, strict=True):
            if isinstance(driver, FusedDriver):
                driver.options = theirs.options

    def frozen_in_a_capture(self) -> Any:
        options = [x.options for _, x in self.drivers if isinstance(x, FusedDriver)]
        return self.structure, options, {key: id(x) for key, x in self.dials.linked.items()}

    def gradients(self) -> list[Gradients]:
        return [checked_gradients(zip(x.params, x.entries, strict=True)) for _, x in self.drivers]

    def step(
        self,
        gradients: list[Gradients],
        calls: Sequence[int],
        skips: Sequence[Any],
        grad_scale: Tensor | None,
    ) -> None:
        """`calls` counts each group's earlier steps. Any of `skips` may be a tensor."""
        self.is_captured = is_capturing()
        if self.is_captured and any(x.device != self.device for x in self.dials.linked.values()):
            raise RuntimeError(
                f"An option is a tensor that is not on {self.device}, which a captured step "
                "cannot follow. Give it as a number, or move it there."
            )
        work = [(*pair, grads) for pair, grads in zip(self.drivers, gradients, strict=True)]
        with _torch.full_precision(self.device):
            if grad_scale is not None:
                unscale(gradients, grad_scale)
            sizes: list[Tensor] = []
            for _, driver, grads in work:
                found = driver.load(grads)
                is_here = driver.device == self.device
                sizes += (
                    found if is_here or not found else [torch.stack([*found]).sum().to(self.device)]
                )
            ok = self.is_sound(sizes, skips)
            self.dials.begin(ok)

            batched = [(row, x, grads) for row, x, grads in work if isinstance(x, Driver)]
            idle = [tensor for _, driver, grads in batched for tensor in driver.idle_state(grads)]
            kept = _torch.clone_all(idle) if idle else []
            for row, x, _ in batched:
                x.begin(self.dials.now[row], ok)
            self._advance([driver for _, driver, _ in batched])
            for row, driver, grads in work:
                section, decay = self.sections[row], self.known_decay(row)
                if isinstance(driver, Driver):
                    driver.refresh(None if self.is_captured else calls[section.group])
                    driver.write(grads, may_decay=decay != 0)
                else:
                    driver.write(grads, self.dials.now[row], decay)
            if idle:
                _torch.copy_all(idle, kept)
            self.dials.end()

    def is_sound(self, sizes: Sequence[Tensor], skips: Sequence[Any]) -> Tensor:
        """A scalar: whether all `sizes` are finite, the options in range, and no skip is asked."""
        stacked = torch.stack([*sizes]) if sizes else torch.zeros(1, device=self.device)
        ok = (stacked - stacked).any().logical_not_()  # `isfinite` takes more calls
        if self.dials.linked:
            ok &= self.dials.are_sound()
        for skip in skips:
            if isinstance(skip, Tensor):
                ok &= skip.to(self.device).reshape(()).logical_not()
            elif skip:
                ok.zero_()
        return ok

    def known_decay(self, row: int) -> float | None:
        """None where only the device knows it."""
        is_fixed = not self.is_captured and (row, "weight_decay") not in self.dials.linked
        return self.sections[row].values["weight_decay"] if is_fixed else None

    def last_changes(self) -> Iterator[tuple[Entry, Tensor, Tensor]]:
        """The weights and their change without decay, of the parameters that are batched."""
        for _, driver in self.drivers:
            if isinstance(driver, Driver):
                yield from zip(driver.entries, driver.params, driver.views, strict=True)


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
        if present := [grad for grad in grads if grad is not None]:
            _torch.multiply_all(present, factor.to(present[0]))
