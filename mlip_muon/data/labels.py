"""Find a frame's energy, forces and stress, under whichever names they have."""

import re
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from mlip_muon.data.config import ReadConfig
from mlip_muon.errors import InputError

KINDS = ("energy", "forces", "stress")
_NAMES = {
    "energy": "(tot|total)?_?energy",
    "free_energy": "free_?energy",
    "forces": "forces?",
    "stress": "stress(es)?",
    "virial": "virials?",
}
_USUAL = {
    kind: re.compile(f"((ref|dft|qm)[_-]?)?{name}([_-](ref|dft|qm))?", re.IGNORECASE)
    for kind, name in _NAMES.items()
}


class Label(NamedTuple):
    key: str
    value: np.ndarray  # energy [], forces [atoms, 3] or stress [6]


def stored_values(atoms: Atoms) -> list[tuple[str, Any]]:
    """All that could be a label. A calculator's results are read raw: constraints zero forces."""
    info = atoms.info
    nested = [info[key] for key in ("key_value_pairs", "data") if isinstance(info.get(key), dict)]
    places = [getattr(atoms.calc, "results", {}), info, atoms.arrays, *nested]
    return [
        (str(key), value) for place in places for key, value in place.items() if value is not None
    ]


def find_labels(atoms: Atoms, volume: float, config: ReadConfig) -> dict[str, Label]:
    """The labels that the frame has, in the file's units. `volume` is infinite without a cell."""
    stored = stored_values(atoms)

    def read(kind: str, key: str | None, shapes: list[tuple[int, ...]]) -> list[Label]:
        found = [(k, v) for k, v in stored if (k == key if key else _USUAL[kind].fullmatch(k))]
        # ASE's `stresses` has a row for each atom.
        found = [(k, v) for k, v in found if key or k != "stresses" or np.shape(v) in shapes]
        return [Label(k, _numbers(kind, k, v, shapes)) for k, v in found]

    # VASP writes a free energy beside the energy: it stands in only where that is absent.
    energies = read("energy", config.energy_key, [(), (1,)])
    if not energies and not config.energy_key:
        energies = read("free_energy", None, [(), (1,)])
    candidates = {
        "energy": [Label(key, value.reshape(())) for key, value in energies],
        "forces": read("forces", config.forces_key, [(len(atoms), 3)]),
        "stress": [],
    }
    if np.isfinite(volume):
        for kind, key, other, factor in (
            ("stress", config.stress_key, config.virial_key, 1.0),
            ("virial", config.virial_key, config.stress_key, -1 / volume),
        ):
            tensors = read(kind, key, [(6,), (9,), (3, 3)]) if key or not other else []
            candidates["stress"] += [Label(k, factor * _voigt(v)) for k, v in tensors]
    return {kind: _agreed(kind, found) for kind, found in candidates.items() if found}


def _numbers(kind: str, key: str, value: Any, shapes: list[tuple[int, ...]]) -> np.ndarray:
    array = np.asarray(value)
    name = kind if kind == key else f"{kind} ({key})"
    if array.dtype.kind not in "iuf":
        problem = f"is {str(value)[:40]!r}, not a number"
    elif array.shape not in shapes:
        problem = f"has shape {list(array.shape)}, not {' or '.join(str(list(s)) for s in shapes)}"
    elif not np.isfinite(array).all():
        problem = "holds NaN or infinity"
    else:
        return array.astype(np.float64)
    raise InputError(f"its {name} {problem}. Correct it, or remove the label or the frame.")


def _voigt(tensor: np.ndarray) -> np.ndarray:
    return tensor if tensor.size == 6 else full_3x3_to_voigt_6_stress(tensor.reshape(3, 3))


def _agreed(kind: str, labels: list[Label]) -> Label:
    first, *others = labels
    for other in others:
        # Total energies are large, so theirs is an absolute tolerance.
        if not np.allclose(
            first.value, other.value, rtol=0 if kind == "energy" else 1e-4, atol=1e-5
        ):
            option = f"--{kind}-key" + " or --virial-key" * (kind == "stress")
            raise InputError(f"{first.key} and {other.key} disagree. Choose one with {option}.")
    return first
