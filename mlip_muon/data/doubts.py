"""Numbers that parse, but are too far from any chemistry to be meant."""

from collections import Counter
from collections.abc import Callable, Collection

import numpy as np
from ase import Atoms

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.labels import Label
from mlip_muon.data.neighbours import checked_pairs, closeness
from mlip_muon.data.states import is_lone

# Takes the kind of doubt and what is said of it. `train` refuses, and other commands warn.
Doubt = Callable[[str, str], None]

# Distances are in sums of two covalent radii. Hot, compressed crystals reach 0.44, with
# 11 eV/Å and 7 eV/Å³. So a large label is doubted only where the atoms are not that close.
RELAXED = 0.75
LARGE = {"forces": 8.0, "stress": 1.0}  # eV/Å as a root mean square, and eV/Å³
HUGE = {"forces": 200.0, "stress": 20.0}  # at any distance
TOO_NEAR, TOO_FAR = 0.3, 1.4
REACH = 6.0  # Å, of the search for the nearest pair
MEASURED = 16  # frames of each file whose distances are looked at
BINDING = -14.0, 3.0  # eV/atom. Tungsten's is -9, and -13 against an atom with no spin.
SAME_ATOM = 0.1  # eV, by which two calculations of one isolated atom may differ
FORMULAS = 1000  # whose binding is looked at
NOBLE = (2, 10, 18, 36, 54, 86)
# A torque may be that of random errors of this size in the forces: a share of them, and eV/Å.
FORCE_NOISE = 0.1, 0.05
VACUUM = 8.0  # Å, across which a molecule's images exert next to no torque

# For each doubt, the share of a file's frames that raises it, and what is said.
DOUBTS = {
    "forces": (
        0.1,
        "the forces are far larger than such distances give. If they are in kcal/mol or kJ/mol, "
        "give --energy-unit, or --forces-unit for the forces alone. If they are right, give "
        "--energy-unit eV.",
    ),
    "stress": (
        0.1,
        "the stress is over 160 GPa. If it is in kbar or GPa, give --stress-unit, and for VASP's "
        "own numbers also --stress-sign vasp. If it is a virial, give --virial-key. If it is "
        "right, give --stress-unit eV/A^3.",
    ),
    "near": (
        0.5,
        "atoms are far closer than in any bond. If lengths are in nm, give --length-unit nm. If "
        "they are right, give --length-unit Angstrom.",
    ),
    "far": (
        0.75,
        "no two atoms are bonded. If lengths are in Bohr or pm, give --length-unit. If they are "
        "right, give --length-unit Angstrom.",
    ),
    "torque": (
        0.1,
        "the forces have a net torque, which those of a free molecule never have (first in "
        "{where}). They may be in other axes than the positions, or zeroed on fixed atoms, or "
        "include an outer field. Write the molecule's own forces in the axes of its positions, "
        "or train on the energies alone with --forces-weight 0.",
    ),
}


def _nearest_pair(atoms: Atoms) -> float:
    """In sums of covalent radii. It starts short, since wrong units may give very many pairs."""
    for cutoff in 0.6, 3.0, REACH:
        pairs, vectors = checked_pairs(atoms, cutoff)
        if len(pairs):
            return closeness(atoms, pairs, vectors)
    return np.inf


def _is_free(atoms: Atoms) -> bool:
    """Whether it is a molecule or cluster, in a box or not."""
    if not atoms.pbc.any():
        return True
    inverse = np.linalg.inv(atoms.cell.complete())
    gaps = (1 - np.ptp(atoms.positions @ inverse, axis=0)) / np.linalg.norm(inverse, axis=0)
    return bool((gaps[atoms.pbc] > VACUUM).all())


def _has_torque(atoms: Atoms, forces: np.ndarray) -> bool:
    arms = atoms.positions - atoms.positions.mean(0)
    noise = FORCE_NOISE[0] * np.linalg.norm(forces, axis=1) + FORCE_NOISE[1]
    torque = np.linalg.norm(np.cross(arms, forces).sum(0))
    return bool(torque > np.linalg.norm(np.linalg.norm(arms, axis=1) * noise))


class Doubts:
    """Each file is judged by itself, and each doubt is raised once. A named unit is not doubted."""

    def __init__(self, config: ReadConfig, doubt: Doubt) -> None:
        self._config, self._doubt, self._origin, self._open = config, doubt, "", dict(DOUBTS)
        self._seen: Counter[str] = Counter()
        self._doubted: Counter[str] = Counter()
        self._first: dict[str, str] = {}  # the first frame of the file that raised each doubt
        self._unread: dict[str, tuple[str, list[str]]] = {}  # a frame, and its likely keys
        self._lone: dict[int, list[tuple[float, str]]] = {}  # eV, and the frame
        self._lowest: dict[bytes, float] = {}  # eV, for each formula

    def turn_to(self, origin: str) -> None:
        """Before each frame."""
        if origin != self._origin:
            self._judge_file()
            self._origin = origin
        elif self._seen["near"] == MEASURED:  # early, since wrong lengths make reading slow
            self._judge("near")

    def see(
        self,
        where: str,
        atoms: Atoms,
        labels: dict[str, Label],
        named: Collection[str],
        unread: dict[str, list[str]],
    ) -> None:
        for kind, keys in unread.items():
            if keys and not getattr(self._config, f"{kind}_key") and not is_lone(atoms):
                self._unread.setdefault(kind, (where, keys))
        if "energy" in labels:
            self._see_energy(where, atoms, float(labels["energy"].value))
        if "forces" in labels and len(atoms) > 1 and _is_free(atoms):
            self._count("torque", where, _has_torque(atoms, labels["forces"].value))
        if len(atoms) < 3 and not (atoms.pbc.any() and "stress" in labels):
            return  # a scan of two atoms may be at any distance
        for kind in (LARGE.keys() & labels.keys() & self._open.keys()) - set(named):
            value = labels[kind].value
            size = np.abs(value).max() if kind == "stress" else np.sqrt(np.square(value).mean())
            is_large = size > HUGE[kind] or (size > LARGE[kind] and _nearest_pair(atoms) > RELAXED)
            self._count(kind, where, is_large)
        if len(atoms) >= 3 and self._seen["near"] < MEASURED and "length" not in named:
            distance, is_noble = _nearest_pair(atoms), np.isin(atoms.numbers, NOBLE).any()
            self._count("near", where, distance < TOO_NEAR)
            self._count("far", where, distance > TOO_FAR and not is_noble)

    def _count(self, kind: str, where: str, is_doubted: bool) -> None:
        self._seen[kind] += 1
        if is_doubted:
            self._doubted[kind] += 1
            self._first.setdefault(kind, where)

    def _judge(self, kind: str) -> None:
        if kind in self._open and self._doubted[kind] > DOUBTS[kind][0] * self._seen[kind]:
            text = self._open.pop(kind)[1].format(where=self._first[kind])
            self._doubt(kind, f"in {self._origin}, {text}")

    def _judge_file(self) -> None:
        for kind in DOUBTS:
            self._judge(kind)
        for record in self._seen, self._doubted, self._first:
            record.clear()

    def _see_energy(self, where: str, atoms: Atoms, energy: float) -> None:
        if is_lone(atoms):
            self._lone.setdefault(atoms.numbers[0], []).append((energy, where))
            return
        formula = np.bincount(atoms.numbers).tobytes()
        if formula in self._lowest or len(self._lowest) < FORMULAS:
            self._lowest[formula] = min(energy, self._lowest.get(formula, np.inf))

    def finish(self) -> None:
        self._judge_file()
        for kind, (where, keys) in self._unread.items():
            option = f"--{kind}-key" + " or --virial-key" * (kind == "stress")
            self._doubt(
                kind,
                f"no {kind} was read from {where}. To use {' or '.join(keys)}, give {option}. To "
                f"train with no {kind}, give --{kind}-weight 0.",
            )
        for (low, first), (high, second) in ((min(x), max(x)) for x in self._lone.values()):
            if high - low > SAME_ATOM:
                self._doubt(
                    "isolated",
                    f"one isolated atom has two energies: {low:.6g} eV in {first}, and {high:.6g} "
                    f"eV in {second}. One may be an ion or in another spin state. Remove it, or "
                    "give the right energies with --isolated-atoms.",
                )
        if (binding := self._binding()) is not None and not BINDING[0] < binding < BINDING[1]:
            self._doubt(
                "isolated",
                f"the isolated atoms imply a binding energy of {-binding:.4g} eV/atom, which no "
                "material has. Their energies may be placeholders, or from another method or unit. "
                "Give the right ones with --isolated-atoms, or remove the lone atoms.",
            )

    def _binding(self) -> float | None:
        """Of a typical formula, in eV/atom above its isolated atoms."""
        whole, partial = [], []
        for formula, energy in self._lowest.items():
            counts = np.frombuffer(formula, dtype=np.intp)
            known = [z for z in self._lone if z < len(counts) and counts[z]]
            binding = (energy - sum(counts[z] * self._lone[z][0][0] for z in known)) / counts.sum()
            if len(known) == np.count_nonzero(counts):
                whole.append(binding)
            elif known:  # the other atoms' energies may be very low, but hardly positive
                partial.append(max(binding, 0))
        return float(np.median(whole or partial)) if whole or partial else None
