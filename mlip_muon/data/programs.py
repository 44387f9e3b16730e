"""Look through a program's own output for what ASE would misread without a word."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mlip_muon.errors import InputError

# What begins a frame in formats whose last frame ASE drops without a word if it is cut short.
FRAME_MARKS = {"vasp-out": "TOTAL-FORCE", "vasp-xml": "<calculation>"}
ON_THE_FLY = re.compile(r'TOTAL-FORCE.*\(ML\)|ML_LMLFF(\s*=|"\s*>)\s*\.?T')
# With these, Gaussian's forces belong to another energy than the one that ASE takes.
OTHER_ENERGIES = {
    "Total Energy, E(": "an excited state",
    "ONIOM: extrapolated energy": "an ONIOM calculation",
    "Counterpoise corrected energy": "a counterpoise correction",
    "Counterpoise: corrected energy": "a counterpoise correction",
    "MCSCF converged": "a CASSCF calculation",
}
STATE = re.compile(r"\s*Charge =\s*(-?\d+) Multiplicity =\s*(\d+)")


class Survey(NamedTuple):
    frames: int  # the fewest that ASE must find
    info: dict[str, int]  # what holds for each, and ASE does not keep


def survey(kind: str, lines: Iterable[str]) -> Survey:
    """`kind` is ASE's name for the format."""
    if kind == "gaussian-out":
        return Survey(0, _gaussian(lines))
    mark, frames = FRAME_MARKS.get(kind), 0
    for line in lines:
        frames += bool(mark and mark in line)
        if mark and "ML" in line and ON_THE_FLY.search(line):
            raise InputError(
                "it is a run with VASP's on-the-fly machine learning (ML_LMLFF), and ASE cannot "
                "tell its DFT steps from the predicted ones. Convert the DFT steps, which are in "
                "ML_ABN, to extended XYZ, or compute the frames again without ML_LMLFF."
            )
    return Survey(frames, {})


def _gaussian(lines: Iterable[str]) -> dict[str, int]:
    info: dict[str, int] = {}
    has_ended = has_input_axes = False
    for line in lines:
        for mark, what in OTHER_ENERGIES.items():
            if mark in line:
                raise InputError(
                    f"it is Gaussian's output for {what}, whose energy ASE does not read. Convert "
                    "it to extended XYZ, with the energy to which the forces belong."
                )
        if not info and (found := STATE.match(line)):
            info = {"charge": int(found[1]), "spin": int(found[2])}
        elif "Normal termination" in line or line.startswith(" 1\\1\\GINC"):
            has_ended = True
        elif "Proceeding to internal job step" in line:  # `opt freq` repeats its last frame
            has_ended = False
        elif "orientation:" in line:
            has_input_axes |= "Standard" not in line
            if has_ended:
                raise InputError(
                    "it holds several linked Gaussian jobs, and ASE reads only the first. Split it "
                    'into one file for each job, after each "Normal termination".'
                )
        elif "Forces (Hartrees/Bohr)" in line and not has_input_axes:
            raise InputError(
                "its positions are in Gaussian's standard orientation, and its forces in the axes "
                "of the input orientation. Run it again with NoSymm or Geom=PrintInputOrient."
            )
    return info
