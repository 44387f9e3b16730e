"""The last lines of a run: the errors before and after, and how to load the result."""

from typing import NamedTuple

import torch
from torch import nn

from mlip_muon.trainers.frames import Frames


class Errors(NamedTuple):
    """Mean absolute errors. None where no frame has the label."""

    forces: float | None  # meV/Å
    energy: float | None  # meV/atom


def errors_of(model: nn.Module, frames: Frames) -> Errors:
    forces, energies = [torch.zeros(0)], [torch.zeros(0)]
    for x in frames.compared(model, frames.sample()):  # a prediction that is NaN must show
        forces.append((x.forces_label - x.forces)[~x.forces_label.isnan()])
        energies.append(x.energy_error[~x.energy_label.isnan()])
    found = map(torch.cat, (forces, energies))
    return Errors(*(1e3 * x.abs().mean().item() if len(x) else None for x in found))


class Report:
    """Make it before the first step, on the first process. `kind` says which frames these are."""

    def __init__(self, model: nn.Module, frames: Frames, kind: str) -> None:
        self.frames, self.kind, self.before = frames, kind, errors_of(model, frames)

    def closing(self, saved: nn.Module, calculator: str, arguments: str) -> str:
        """`saved` is the model that `calculator`, written module:name, loads from `arguments`."""
        count = len(self.frames.sample())
        lines = [f"mean absolute errors on {count} {self.kind} frames, before and after this run:"]
        after = errors_of(saved, self.frames)
        rows = zip(("forces", "energy"), self.before, after, ("meV/Å", "meV/atom"), strict=True)
        for name, first, last, unit in rows:
            if first is not None and last is not None:
                verdict = "" if last <= first else ", which is worse"
                lines.append(f"  {name}: {first:.1f} -> {last:.1f} {unit}{verdict}")
        module, _, name = calculator.rpartition(":")
        loading = f"from {module} import {name.partition('.')[0]}; calc = {name}({arguments})"
        return "\n".join([*lines, "To load the result in ASE:", f"  {loading}"])
