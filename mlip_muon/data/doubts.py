"""Warn of numbers that parse, but are too far from any chemistry to be meant."""

from collections import Counter

import numpy as np
from ase import Atoms

from mlip_muon.data.declared import Warn
from mlip_muon.data.labels import Label
from mlip_muon.data.neighbours import checked_pairs, closeness

# Distances are in sums of two covalent radii. Hot, compressed crystals reach 0.44, with
# 11 eV/Å and 7 eV/Å³. So a large label is doubted only where the atoms are not that close.
RELAXED = 0.75
LARGE = {"forces": 8.0, "stress": 1.0}  # eV/Å as a root mean square, and eV/Å³
HUGE = {"forces": 200.0, "stress": 20.0}  # at any distance
TOO_NEAR, TOO_FAR = 0.3, 1.4
REACH = 6.0  # Å, of the search for the nearest pair
MEASURED = 16  # frames of each file whose distances are looked at
BINDING = -14.0, 3.0  # eV/atom. Tungsten's is -9, and -13 against an atom with no spin.
FORMULAS = 1000  # whose binding is looked at
NOBLE = (2, 10, 18, 36, 54, 86)

# For each doubt, the share of the frames that raises it, and what is said.
DOUBTS = {
    "forces": (
        0.1,
        "the forces are far larger than such distances give. If they are in kcal/mol or kJ/mol, "
        "give --energy-unit, or --forces-unit for the forces alone.",
    ),
    "stress": (
        0.1,
        "the stress is over 160 GPa. If it is in kbar or GPa, give --stress-unit, and for VASP's "
        "own numbers also --stress-sign vasp. If it is a virial, give --virial-key.",
    ),
    "near": (
        0.5,
        "atoms are far closer than in any bond. If lengths are in nm, give --length-unit.",
    ),
    "far": (0.75, "no two atoms are bonded. If lengths are in Bohr or pm, give --length-unit."),
}


def _nearest_pair(atoms: Atoms) -> float:
    """In sums of covalent radii. It starts short, since wrong units may give very many pairs."""
    for cutoff in 0.6, 3.0, REACH:
        pairs, vectors = checked_pairs(atoms, cutoff)
        if len(pairs):
            return closeness(atoms, pairs, vectors)
    return np.inf


class Doubts:
    """Each file is judged by itself, and each doubt is raised once."""

    def __init__(self, warn: Warn) -> None:
        self._warn, self._origin, self._open = warn, "", dict(DOUBTS)
        self._seen: Counter[str] = Counter()
        self._doubted: Counter[str] = Counter()
        self._lone: dict[int, float] = {}  # eV
        self._lowest: dict[bytes, float] = {}  # eV, for each formula

    def see(self, origin: str, atoms: Atoms, labels: dict[str, Label]) -> None:
        if origin != self._origin:
            self._judge_file()
            self._origin = origin
        if "energy" in labels:
            self._see_energy(atoms, float(labels["energy"].value))
        if len(atoms) < 3 and not (atoms.pbc.any() and "stress" in labels):
            return  # a scan of two atoms may be at any distance
        for kind in LARGE.keys() & labels.keys() & self._open.keys():
            value = labels[kind].value
            size = np.abs(value).max() if kind == "stress" else np.sqrt(np.square(value).mean())
            is_large = size > HUGE[kind] or (size > LARGE[kind] and _nearest_pair(atoms) > RELAXED)
            self._count(kind, is_large)
        if len(atoms) >= 3 and self._seen["near"] < MEASURED:
            distance = _nearest_pair(atoms)
            self._count("near", distance < TOO_NEAR)
            self._count("far", distance > TOO_FAR and not np.isin(atoms.numbers, NOBLE).any())
            if self._seen["near"] == MEASURED:  # early, since wrong lengths make reading slow
                self._judge("near")

    def _count(self, kind: str, is_doubted: bool) -> None:
        self._seen[kind] += 1
        self._doubted[kind] += bool(is_doubted)

    def _judge(self, kind: str) -> None:
        if kind in self._open and self._doubted[kind] > DOUBTS[kind][0] * self._seen[kind]:
            self._warn(f"In {self._origin}, {self._open.pop(kind)[1]}")

    def _judge_file(self) -> None:
        for kind in DOUBTS:
            self._judge(kind)
        self._seen.clear()
        self._doubted.clear()

    def _see_energy(self, atoms: Atoms, energy: float) -> None:
        if len(atoms) == 1 and _nearest_pair(atoms) == np.inf:
            self._lone[atoms.numbers[0]] = energy
            return
        formula = np.bincount(atoms.numbers).tobytes()
        if formula in self._lowest or len(self._lowest) < FORMULAS:
            self._lowest[formula] = min(energy, self._lowest.get(formula, np.inf))

    def finish(self) -> None:
        self._judge_file()
        whole, partial = [], []
        for formula, energy in self._lowest.items():
            counts = np.frombuffer(formula, dtype=np.intp)
            known = [z for z in self._lone if z < len(counts) and counts[z]]
            binding = (energy - sum(counts[z] * self._lone[z] for z in known)) / counts.sum()
            if len(known) == np.count_nonzero(counts):
                whole.append(binding)
            elif known:  # the other atoms' energies may be very low, but hardly positive
                partial.append(max(binding, 0))
        bindings = whole or partial
        if bindings and not BINDING[0] < (binding := np.median(bindings)) < BINDING[1]:
            self._warn(
                f"The isolated atoms imply a binding energy of {-binding:.4g} eV/atom, which no "
                "material has. Their energies may be placeholders, or from another method or unit. "
                "Correct them, or remove the lone atoms."
            )
