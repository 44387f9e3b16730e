"""Find a frame's energy, forces and stress, under whichever names they have."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from mlip_muon.data.config import QUANTITIES, ReadConfig
from mlip_muon.data.declared import AFFIXED, Units, Warn, weights_of
from mlip_muon.data.neighbours import stress_volume
from mlip_muon.errors import InputError

KINDS = ("energy", "forces", "stress")
_NAMES = {
    "energy": "(tot|total|pot|potential)?_?energy",
    "free_energy": "free_?energy",
    "forces": "forces?",
    "gradient": "((total|energy|nuclear)_?)?grad(ients?|s)?|de_?d[rx]",
    "stress": "stress(es)?",
    "virial": "virials?",
}
_USUAL = {kind: re.compile(AFFIXED.format(name), re.IGNORECASE) for kind, name in _NAMES.items()}
_GRADIENT = re.compile(r"(?<![a-z])grad(ients?|s)?(?![a-z])", re.IGNORECASE)
_LIKELY = {"energy": "energ|^e$", "forces": "force|grad|^f$|frc", "stress": "stress|virial"}
_NO_LABEL = re.compile(
    "unit|weight|^predicted_|kin|fermi|^(stresses|virials|energies)$|pos|moment|vel|mag|dipol|disp",
    re.IGNORECASE,
)
SCALAR, TENSOR = [(), (1,)], [(6,), (9,), (3, 3)]
Shapes = list[Any]


class Label(NamedTuple):
    key: str
    value: np.ndarray  # energy [] in eV, forces [atoms, 3] in eV/Å or stress [6] in eV/Å³
    weight: float = 1.0


def _infos(atoms: Atoms) -> list[dict[Any, Any]]:
    """With a database's own fields, which ASE nests."""
    nested = (atoms.info.get(key) for key in ("key_value_pairs", "data"))
    return [atoms.info, *(x for x in nested if isinstance(x, dict))]


def info_of(atoms: Atoms) -> dict[str, Any]:
    return {str(key): value for info in _infos(atoms) for key, value in info.items()}


def stored_values(atoms: Atoms) -> list[tuple[str, Any]]:
    """All that could be a label. A calculator's results are read raw: constraints zero forces."""
    places = [getattr(atoms.calc, "results", {}), *_infos(atoms), atoms.arrays]
    return [
        (str(key), value) for place in places for key, value in place.items() if value is not None
    ]


def _affix(key: str) -> str:
    """Such as the ref of REF_energy, which tells one calculation's labels from another's."""
    found = re.search("^(ref|dft|qm)|(ref|dft|qm)$", key.lower())
    return found[0] if found else ""


class Finder:
    """`is_converted`: ASE has read the frame from a program's own units and signs."""

    def __init__(self, atoms: Atoms, config: ReadConfig, warn: Warn, is_converted: bool) -> None:
        if is_converted and (config.units or config.flips_a_sign):
            warn("ASE converts a program's output itself, so options for units and sign skip it.")
            units: Any = {f"{x}_unit": None for x in QUANTITIES}
            config = replace(config, stress_sign="ase", forces_sign="force", **units)
        self.atoms, self.config, self.warn = atoms, config, warn
        self.stored, declared = stored_values(atoms), info_of(atoms)
        self.units, self.weights = Units(declared, config, warn), weights_of(declared)
        self.has_unused = False  # a label of weight 0

    def labels(self) -> dict[str, Label]:
        forces = self._forces()
        found = zip(KINDS, (self._energies(forces), forces, self._stresses()), strict=True)
        return {kind: self._agreed(kind, labels) for kind, labels in found if labels}

    def candidates(self, kind: str) -> list[str]:
        """The keys that may hold a label that was not found."""
        if not self.weights[kind] or (kind == "stress" and stress_volume(self.atoms) == np.inf):
            return []
        shapes: Any = {"energy": SCALAR, "forces": [(len(self.atoms), 3)], "stress": TENSOR}[kind]
        found = []
        for key, value in self.stored:
            if not isinstance(value, np.ndarray | float) or np.shape(value) not in shapes:
                continue
            if _NO_LABEL.search(key) or _USUAL["virial"].fullmatch(key):
                continue
            if re.search(_LIKELY[kind], key.lower()) or (kind == "forces" and _cancel(value)):
                found.append(key)
        return found

    def _named(self, kind: str, key: str | None) -> list[tuple[str, Any]]:
        return [(k, v) for k, v in self.stored if (k == key if key else _USUAL[kind].fullmatch(k))]

    def _checked(self, kind: str, found: list[tuple[str, Any]], shapes: Shapes) -> list[Label]:
        """In the file's units. What has no weight may hold anything."""
        if not (weight := self.weights[kind]):
            self.has_unused |= bool(found)
            return []
        return [Label(k, _numbers(kind, k, v, shapes), weight) for k, v in found]

    def _energies(self, forces: list[Label]) -> list[Label]:
        """With smearing, forces are the derivative of the free energy, and of no other."""

        def in_ev(found: list[tuple[str, Any]]) -> list[Label]:
            labels = self._checked("energy", found, SCALAR)
            return [Label(k, x.reshape(()) * self.units.size("energy", k), w) for k, x, w in labels]

        key = self.config.energy_key
        plain = in_ev(self._named("energy", key))
        free = [] if key else self._named("free_energy", None)
        if not plain:
            return in_ev(free)
        first = self._agreed("energy", plain)
        free = [(k, v) for k, v in free if _affix(k) in {_affix(x.key) for x in forces}]
        return in_ev(free) or [first]

    def _forces(self) -> list[Label]:
        key, shape, labels = self.config.forces_key, (len(self.atoms), 3), []
        found = self._named("forces", key)
        if not key:
            found += [(k, v) for k, v in self._named("gradient", None) if np.ndim(v) == 2]
        for k, x, weight in self._checked("forces", found, [shape]):
            if self.config.forces_sign == "gradient":
                x = -x
            elif _GRADIENT.search(k) or _USUAL["gradient"].fullmatch(k):
                self.warn(f"{k} is taken for the energy's gradient, so forces are minus it.")
                x = -x
            labels.append(Label(k, x * self.units.size("forces", k), weight))
        return labels

    def _stresses(self) -> list[Label]:
        config, volume = self.config, stress_volume(self.atoms)
        stresses = self._tensors("stress", config.stress_key, config.virial_key, volume)
        virials = self._tensors("virial", config.virial_key, config.stress_key, volume)
        sign, size = -1 if config.stress_sign == "vasp" else 1, self.units.size
        return [Label(k, sign * x * size("stress", k), w) for k, x, w in stresses] + [
            Label(k, -1 / volume * x * (size("virial", k) / size("length") ** 3), w)
            for k, x, w in virials
        ]

    def _tensors(self, kind: str, key: str | None, rival: str | None, volume: float) -> list[Label]:
        found = []
        for k, value in self._named(kind, key) if key or not rival else ():
            shape = np.shape(value)
            has_rows = len(shape) > 1 and shape[0] == len(self.atoms) and shape not in TENSOR
            if not key and (has_rows or (k == "stresses" and shape not in TENSOR)):
                self.warn(f"{k} has a row for each atom, and is not used.")
            elif np.isfinite(volume):
                found.append((k, value))
            elif self.weights[kind]:
                self.warn(f"{k} is dropped from frames that have no periodic cell.")
        return [x._replace(value=_voigt(x.value)) for x in self._checked(kind, found, TENSOR)]

    def _agreed(self, kind: str, labels: list[Label]) -> Label:
        first, *others = labels
        for other in others:
            # Total energies are large, so theirs is an absolute tolerance.
            relative = 0 if kind == "energy" else 1e-4
            absolute = 1e-5 * max(1, self.units.size(kind, first.key))
            if not np.allclose(first.value, other.value, rtol=relative, atol=absolute):
                option = f"--{kind}-key" + " or --virial-key" * (kind == "stress")
                raise InputError(f"{first.key} and {other.key} disagree. Choose one with {option}.")
        return first


def _cancel(vectors: Any) -> bool:
    """Whether they sum to zero, as forces do."""
    is_real = vectors.dtype.kind == "f"
    return bool(is_real and np.linalg.norm(vectors.sum(0)) < 0.01 * np.linalg.norm(vectors))


def _numbers(kind: str, key: str, value: Any, shapes: Shapes) -> np.ndarray:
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
