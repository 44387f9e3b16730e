"""Physical checks of the models in models/: energy drift, a torsion, an equation of state."""

import argparse
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.eos import calculate_eos
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure

from mlip_muon.calculator import PotentialCalculator

MODELS = Path(__file__).parents[1] / "models"


def drift(data: Path, calculator: PotentialCalculator) -> None:
    """10 ps at 0.5 fs, from a frame of the 300 K trajectory."""
    atoms = ase.io.read(data / "acac/test_MD_300K.xyz", 0)
    atoms.calc = calculator
    thermal = np.sqrt(atoms.get_masses() * units.kB * 300)
    atoms.set_momenta(np.random.default_rng(0).normal(size=(len(atoms), 3)) * thermal[:, None])
    steps = VelocityVerlet(atoms, 0.5 * units.fs).irun(20_000)
    energies, temperatures = np.array(
        [(atoms.get_total_energy(), atoms.get_temperature()) for _ in steps]
    ).T
    energies = 1000 * (energies - energies[0]) / len(atoms)
    slope = np.polyfit(np.linspace(0, 1, len(energies)), energies, 1)[0]
    print(f"NVE at {temperatures.mean():.0f} K: drift {slope:.4f} meV/atom")
    print(f"fluctuation: {energies.std():.4f} meV/atom")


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


def equation_of_state() -> None:
    atoms = bulk("Si", a=5.47)
    atoms.calc = PotentialCalculator(MODELS / "silicon.safetensors", dtype="float64")
    volume, _, modulus = calculate_eos(atoms, npoints=9, eps=0.08).fit()
    print(f"silicon: a = {(4 * volume) ** (1 / 3):.3f} Å, B = {modulus / units.GPa:.1f} GPa")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Holds acac/; see docs/benchmarks.md.")
    parser.add_argument("--plot", type=Path, default=MODELS / "dihedral.png")
    options = parser.parse_args()
    equation_of_state()
    molecule = PotentialCalculator(MODELS / "acetylacetone.safetensors", compile=True)
    torsion(options.folder, molecule, options.plot)
    drift(options.folder, molecule)
