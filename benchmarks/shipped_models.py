"""The models in models/ against their data: a torsion, and holes in the energy."""

import argparse
from collections.abc import Callable
from itertools import combinations_with_replacement
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.data import chemical_symbols, covalent_radii
from matplotlib.figure import Figure
from scipy.optimize import linprog

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.data import make_graph
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.limits import Limits

MODELS = Path(__file__).parents[1] / "models"
# The cubic cell's edge over the shortest distance.
LIKE = {"diamond": 4 / 3**0.5, "sc": 1, "bcc": 2 / 3**0.5, "fcc": 2**0.5}
UNLIKE = {"zincblende": 4 / 3**0.5, "rocksalt": 2, "cesiumchloride": 2 / 3**0.5}


def torsion(data: Path, calculator: PotentialCalculator, plot: Path) -> None:
    frames = ase.io.read(data / "acac/test_dihedral.xyz", ":")
    angles = [atoms.info["dihedral_angle"] for atoms in frames]
    reference = np.array([atoms.get_potential_energy() for atoms in frames])
    predicted = np.array([calculator.get_potential_energy(atoms) for atoms in frames])
    predicted, reference = (1000 * (x - reference.min()) for x in (predicted, reference))
    print(f"torsion barrier: {np.ptp(predicted):.0f} meV, DFT {np.ptp(reference):.0f} meV")
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(angles, reference, "k.", label="DFT")
    axes.plot(angles, predicted, label="acetylacetone.safetensors")
    axes.set(xlabel="dihedral angle (°)", ylabel="energy (meV)")
    axes.legend()
    figure.savefig(plot, dpi=110)


def deepest_hole(model: Potential, limits: Limits, frames: list[Atoms]) -> tuple[float, float]:
    """The lowest squeezed crystal and dimer, in eV/atom above the ground state of their atoms.

    Each is squeezed from the shortest distance in `limits` to a third of the bond. The ground
    state is the lowest mixture of the `frames`. Where none has its composition, it is the same
    structure's lowest at longer distances.
    """

    def point(atoms: Atoms) -> np.ndarray:
        shares = [(atoms.numbers == z).mean() for z in model.elements]
        with torch.no_grad():  # the calculator would refuse a dimer that is pulled apart
            energy = model(make_graph(atoms, model.config.cutoff)).energy.item()
        return np.array([*shares, energy / len(atoms)])

    known, lowest = np.array([point(atoms) for atoms in frames[:100]]), [np.inf, np.inf]

    def try_out(build: Callable[[float], Atoms], shortest: float, bond: float) -> None:
        squeezed = [point(build(d)) for d in np.linspace(shortest, bond / 3, 16)]
        mixture = linprog(known[:, -1], A_eq=known[:, :-1].T, b_eq=squeezed[0][:-1])
        loose = (point(build(d))[-1] for d in np.linspace(shortest, 2 * shortest, 16))
        ground = mixture.fun if mixture.success else min(loose)
        kind = len(build(1)) == 2 and not build(1).pbc.any()
        lowest[kind] = min(lowest[kind], min(x[-1] for x in squeezed) - ground)

    for i, j in combinations_with_replacement(range(len(model.elements)), 2):
        pair = [model.elements[i], model.elements[j]]
        if not limits.frames[i, j]:
            continue
        scan = limits.shortest[i, j].item(), covalent_radii[pair].sum()
        try_out(lambda d, pair=pair: Atoms(pair, [[0, 0, 0], [d, 0, 0]]), *scan)
        if frames[0].pbc.any():
            name = "".join(chemical_symbols[z] for z in pair[: 1 + (i != j)])
            for lattice, edge in (LIKE if i == j else UNLIKE).items():
                try_out(lambda d, x=(name, lattice), a=edge: bulk(*x, a=a * d), *scan)
    if not frames[0].pbc.any():  # a molecule, shrunk as a whole
        molecule = frames[0]
        try_out(lambda s: Atoms(molecule.numbers, s * molecule.positions), 0.95, 1)
    return lowest[0], lowest[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Holds acac/ and si/; see docs/benchmarks.md.")
    parser.add_argument("--plot", type=Path, default=MODELS / "dihedral.png")
    options = parser.parse_args()
    for name, file in ("silicon", "si/train.xyz"), ("acetylacetone", "acac/train_300K.xyz"):
        model = load_potential(MODELS / f"{name}.safetensors").fuse()
        holes = deepest_hole(model, model.limits, ase.io.read(options.folder / file, "::2"))
        print(
            f"{name}, squeezed: {holes[0]:+.2f} eV/atom at the lowest, {holes[1]:+.2f} as a dimer"
        )
    molecule = PotentialCalculator(MODELS / "acetylacetone.safetensors")
    torsion(options.folder, molecule, options.plot)
