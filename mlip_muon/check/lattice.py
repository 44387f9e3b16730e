"""A crystal's symmetry, its standard cells and its supercells."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import spglib
from ase import Atoms
from ase.geometry import cell_to_cellpar, minkowski_reduce

from mlip_muon.errors import InputError

TOLERANCE = 0.01  # Å; files round their coordinates
LAST_GROUPS = {
    2: "triclinic",
    15: "monoclinic",
    74: "orthorhombic",
    142: "tetragonal",
    167: "trigonal",
    194: "hexagonal",
    230: "cubic",
}
SMALL = 256  # atoms


@dataclass(frozen=True)
class Lattice:
    space_group: str
    number: int  # of the space group
    system: str
    cell: np.ndarray  # [3, 3] in Å: the conventional cell
    volume: float  # Å³/atom

    @property
    def parameters(self) -> np.ndarray:
        """a, b and c in Å, and α, β and γ in degrees."""
        return cell_to_cellpar(self.cell)


def standardized(atoms: Atoms) -> tuple[Atoms, Lattice]:
    """The primitive cell with exact symmetry, in the axes of the conventional one."""
    # Isotopes and magnetic orders keep their own cell.
    traits = [atoms.numbers, atoms.get_masses(), atoms.get_initial_magnetic_moments().round(1)]
    _, examples, kinds = np.unique(
        np.column_stack(traits), axis=0, return_index=True, return_inverse=True
    )
    given = atoms.cell.array, atoms.get_scaled_positions(), kinds.ravel()
    found = spglib.standardize_cell(given, to_primitive=True, symprec=TOLERANCE)  # type: ignore[arg-type]
    symmetry = found and spglib.get_symmetry_dataset(found, symprec=TOLERANCE / 100)  # type: ignore[arg-type]
    if not found or not symmetry:
        raise InputError("spglib finds no space group for it. Check its cell and positions.")
    primitive = atoms[examples[found[2]]]
    # The second search may choose other axes among the equivalent ones.
    primitive.cell = found[0] @ symmetry.std_rotation_matrix.T
    primitive.set_scaled_positions(found[1])
    primitive.cell = minkowski_reduce(primitive.cell)[0]
    primitive.wrap()
    system = [*LAST_GROUPS.values()][bisect_left([*LAST_GROUPS], symmetry.number)]
    volume = primitive.get_volume() / len(primitive)
    return primitive, Lattice(
        symmetry.international, symmetry.number, system, symmetry.std_lattice, volume
    )


def repeats(atoms: Atoms, length: float, even: bool = False) -> np.ndarray:
    """[3]: enough cells for edges of `length` Å. Even ones, if cheap, reach the zone boundary."""
    counts = np.ceil(length / atoms.cell.lengths()).astype(int)
    rounded = counts + counts % 2
    return rounded if even and rounded.prod() * len(atoms) <= SMALL else counts
