"""How good the student is, in words and in one figure."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mlip_muon import check
from mlip_muon.check.figure import draw_into
from mlip_muon.distillation.dynamics import STAGES
from mlip_muon.files import replacing
from mlip_muon.tables import table

EDGES = np.linspace(0, 6, 61)  # Å, of the radial distribution
Errors = dict[str, float]  # as `reference.errors` gives them


@dataclass
class Report:
    """Of a student, on frames of its own dynamics that nothing trained on."""

    temperature: float  # K
    tolerance: float
    errors: dict[str, Errors]  # against the teacher, by the stage's name
    collapses: dict[str, str]  # likewise
    picoseconds: float
    reference: dict[str, Errors] = field(default_factory=dict)  # on the user's frames, by model
    atoms: int = 0  # of the structure that was timed
    speeds: dict[str, float] = field(default_factory=dict)  # atom-steps per second
    checks: dict[str, check.Report | str] = field(default_factory=dict)  # or why there is none
    distributions: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Of the stages at which the student will be used."""
        return [x.name(self.temperature) for x in STAGES if x.temperature <= 1]

    @property
    def relative_error(self) -> float:
        """The greatest force RMSE of those stages, over the RMS force at the temperature."""
        if not all(name in self.errors for name in self.names):
            return np.inf
        own = min(self.errors[name]["own"] for name in self.names[1:])
        return max(self.errors[name]["forces"] for name in self.names) / max(own, 1e-12)

    @property
    def problems(self) -> list[str]:
        """A sentence for each. It is empty if the student is good enough."""
        found = [f"Its dynamics collapsed at {k}: {x}." for k, x in self.collapses.items()]
        if self.tolerance < self.relative_error < np.inf:  # a stage with no frame has collapsed
            found.append(
                f"Its force error is {self.relative_error:.1%} of the forces, and the tolerance "
                f"is {self.tolerance:.1%}."
            )
        student, teacher = (self.checks.get(name) for name in ("student", "teacher"))
        if isinstance(student, check.Report) and isinstance(teacher, check.Report):
            found += [] if teacher.problems else replace(student, error_bars={}).problems
        return found

    def as_text(self) -> str:
        head = ["energy, meV/atom", "forces, meV/Å", "of the forces' own"]
        parts = [
            f"The student's RMSE against the teacher, on fresh frames of {self.picoseconds:.3g} ps "
            f"of its own dynamics:\n{table([['', *head], *_rows(self.errors)])}"
        ]
        if self.reference:
            rows = table([["", *head], *_rows(self.reference)])
            parts.append(f"The RMSE against the frames of the data that were held out:\n{rows}")
        speeds = [
            [name, f"{speed:,.0f}", f"{speed / self.speeds['teacher']:.3g}×"]
            for name, speed in self.speeds.items()
        ]
        parts.append(f"Atom-steps per second, on {self.atoms} atoms:\n{table(speeds)}")
        for name, found in self.checks.items():
            text = (
                f" none, since {found}." if isinstance(found, str) else f"\n{check.as_text(found)}"
            )
            parts.append(f"The {name}'s check:{text}")
        verdict = f"The student holds, with a force error of {self.relative_error:.1%}."
        if self.problems:
            remedy = "Give more --minutes, a larger --size, or a lower --temperature."
            verdict = " ".join(["The student is not good enough.", *self.problems, remedy])
        return "\n\n".join([*parts, verdict])

    def draw(self, path: Path) -> None:
        checks = {name: x for name, x in self.checks.items() if not isinstance(x, str)}
        figure = Figure(figsize=(10, 11.5 if checks else 3.5), layout="constrained")
        panels: Any = figure.subfigures(2, height_ratios=[8, 3.5]) if checks else [figure]
        if checks:
            draw_into(panels[0], checks)
        radial, errors = panels[-1].subplots(1, 2)
        for k, name in enumerate(checks | self.checks):  # in the order of the colours above
            if name in self.distributions:
                middles = (EDGES[1:] + EDGES[:-1]) / 2
                radial.plot(middles, self.distributions[name], color=f"C{k}", label=name)
                radial.legend(frameon=False)
        radial.set(xlabel="distance (Å)", ylabel=f"radial distribution at {self.temperature:g} K")
        shares = [100 * _share(x) for x in self.errors.values()]
        errors.bar(list(self.errors), shares, color="0.6")
        errors.set(ylabel="force RMSE (% of the forces' own)")
        with replacing(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _share(errors: Errors) -> float:
    return errors["forces"] / max(errors["own"], 1e-12)


def _rows(errors: dict[str, Errors]) -> list[list[str]]:
    return [
        [name, f"{1e3 * x['energy']:.1f}", f"{1e3 * x['forces']:.1f}", f"{_share(x):.1%}"]
        for name, x in errors.items()
    ]
