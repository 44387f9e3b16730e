"""Write rattled, strained Cu₃Au cells with the labels of ASE's EMT."""

import argparse
from collections.abc import Iterator

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator


def frames(count: int, seed: int = 0, repeat: int = 2) -> Iterator[Atoms]:
    rng = np.random.default_rng(seed)
    for _ in range(count):
        atoms = bulk("Cu", a=rng.uniform(3.65, 3.85), cubic=True).repeat((repeat, repeat, 1))
        atoms.symbols[rng.choice(len(atoms), len(atoms) // 4, replace=False)] = "Au"
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.01, (3, 3))), scale_atoms=True)
        atoms.rattle(rng.uniform(0.03, 0.15), rng=rng)
        atoms.calc = EMT()
        labels = {
            key: atoms.calc.get_property(key, atoms) for key in ("energy", "forces", "stress")
        }
        atoms.calc = SinglePointCalculator(atoms, **labels)
        yield atoms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ase.io.write(options.path, list(frames(options.frames, options.seed)))
