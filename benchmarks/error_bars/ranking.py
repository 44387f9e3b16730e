"""How well the bars of one model rank and bound its errors, beside a committee of four."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms

from benchmarks.error_bars.cases import DATA, frames_of, step_seconds, trained
from mlip_muon import ErrorBars
from mlip_muon.potential import forces_of
from mlip_muon.sensitivity.probes import Forces
from mlip_muon.training.bars import scores

COLUMNS = ["case", "mean error, meV/Å", "by atom: bars", "committee", "of its mean"]
COLUMNS += ["by frame: bars", "committee", "of its mean"]
COLUMNS += ["inside the 90% bound", "making, in steps"]


def spreads(committee: list[Forces], atoms: Atoms) -> np.ndarray:
    """[3, atoms]: the committee's spread, its first member's errors, and those of its mean."""
    forces = np.array([member(atoms).numpy() for member in committee])
    errors = np.linalg.norm([forces[0], forces.mean(0)] - atoms.get_forces(), axis=2)
    return np.vstack([np.sqrt(forces.var(0).sum(1)), errors])


def rows(network: str, name: str, folder: Path, kept: Path) -> Iterator[list]:
    """The committee includes the model."""
    members = [trained(network, name, seed, folder, kept) for seed in range(4)]
    frames, step = frames_of(folder, name), step_seconds(network, name, folder)
    start = time.process_time()
    bars = ErrorBars(members[0], forces_of(members[0]), frames["train"])
    committee = [forces_of(member.requires_grad_(False)) for member in members]
    bars.calibrate(frames["validation"])
    steps = (time.process_time() - start) / step
    for test in DATA[name].tests:
        theirs = [spreads(committee, atoms) for atoms in frames[test]]
        ours = [np.stack([bars(x), y[1]]) for x, y in zip(frames[test], theirs, strict=True)]
        found = [scores(ours, bars.factor(0.9))]
        found += [scores([x[[0, k]] for x in theirs], 1) for k in (1, 2)]
        yield [
            f"{network}, {name}, {test}",
            round(1000 * found[0]["mean_error"]),
            *(f"{x[f'correlation_by_{kind}']:.3f}" for kind in ("atom", "frame") for x in found),
            f"{found[0]['inside_bound']:.1%}",
            round(steps),
        ]
