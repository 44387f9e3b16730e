"""Small labelled structures. ASE is imported late, since the GPU tests run without it."""

import numpy as np


def labelled(atoms, **results):
    from ase.calculators.singlepoint import SinglePointCalculator

    atoms = atoms.copy()
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def emt_frames(count, seed=0):
    """Rattled, strained Cu₃Au cells of 4, 8 or 7 atoms, with EMT's labels."""
    from ase.build import bulk
    from ase.calculators.emt import EMT

    rng, frames = np.random.default_rng(seed), []
    for k in range(count):
        atoms = bulk("Cu", a=3.75, cubic=True)
        atoms.symbols[0] = "Au"
        atoms = atoms.repeat((1 + (k % 3 > 0), 1, 1))
        if k % 3 == 2:
            del atoms[1]
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.01, (3, 3))), scale_atoms=True)
        atoms.rattle(0.1, rng=rng)
        atoms.calc = EMT()
        energy, forces, stress = (
            atoms.get_potential_energy(),
            atoms.get_forces(),
            atoms.get_stress(),
        )
        frames.append(labelled(atoms, energy=energy, forces=forces, stress=stress))
    return frames


def molecule_frames(count):
    """Rattled methanol, with EMT's labels."""
    from ase.build import molecule
    from ase.calculators.emt import EMT

    frames = []
    for seed in range(count):
        atoms = molecule("CH3OH")
        atoms.rattle(0.05, seed=seed)
        atoms.calc = EMT()
        frames.append(
            labelled(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        )
    return frames
