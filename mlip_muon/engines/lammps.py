"""An ASE calculator's forces in LAMMPS, through `fix external`."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.data import atomic_numbers
from ase.stress import full_3x3_to_voigt_6_stress

from mlip_muon.calculator import PotentialCalculator
from mlip_muon.engines import divided
from mlip_muon.errors import InputError

FIX = "mlip_muon"
TENSOR_ORDER = [0, 1, 2, 5, 4, 3]  # Voigt's components as LAMMPS's: xx, yy, zz, xy, xz, yz
# LAMMPS runs fixes in the order of their definition, and ours cannot be put before the user's.
# These styles do not read the forces before ours are added. Those in capitals are LAMMPS's own.
MAY_COME_FIRST = re.compile(
    r"(nve|nvt|npt|nph|temp|press|langevin|heat|ehex|viscous|viscosity|thermal|momentum|recenter"
    r"|deform|box|move|addforce|addtorque|spring|wall|indent|efield|gravity|drag|restrain|external"
    r"|plumed|colvars|ave|print|vector|halt|balance|property|store/state|dt/reset|deposit"
    r"|evaporate|[A-Z][A-Z_]*)(/.*)?"
)


@contextmanager
def external_forces(lmp: Any, calculator: Calculator, elements: Sequence[str]) -> Iterator[None]:
    """Inside it, LAMMPS adds the calculator's energy, forces and virial to its own.

    `lmp` is a `lammps.lammps` that has its box, and `elements` has a symbol for each atom type.
    A fix that reads or sets forces, as `setforce` and `shake` do, must be defined inside.
    An error of the calculator's ends the run, and is raised on leaving.
    On several MPI processes, the calculator must be a `PotentialCalculator`.
    """
    numbers = _checked_numbers(lmp, elements)
    _check_run_style(lmp)
    _check_fixes(lmp)
    calculate = _calculation(lmp, calculator)
    failures: list[BaseException] = []

    def callback(_: Any, step: int, count: int, tags: Any, positions: Any, forces: Any) -> None:
        if not count:  # LAMMPS gives no arrays, and the others still wait for this process
            tags, positions, forces = np.empty(0), np.empty((0, 3)), np.empty((0, 3))
        forces[:] = 0
        if failures:
            return
        try:
            _check_run_style(lmp)  # it may be set inside, and a run's set-up still comes here
            order = np.argsort(np.ravel(tags))  # LAMMPS sorts its atoms anew as they move
            types = lmp.numpy.extract_atom("type")[order] if count else order
            found = calculate(Atoms(numbers[types - 1], positions[order], **_box(lmp)))
            forces[order] = found.forces
            lmp.fix_external_set_energy_global(FIX, found.energy)
            lmp.fix_external_set_virial_global(FIX, found.virial[TENSOR_ORDER])
        except BaseException as error:  # ctypes would swallow it, and LAMMPS would run on
            failures.append(error)
            lmp.force_timeout()

    lmp.command(f"fix {FIX} all external pf/callback 1 1")
    lmp.command(f"fix_modify {FIX} energy yes virial yes")
    lmp.set_fix_external_callback(FIX, callback)
    try:
        yield
    finally:
        lmp.command(f"unfix {FIX}")
        if failures:
            lmp.command("timer timeout off")
            raise failures[0]


def _checked_numbers(lmp: Any, elements: Sequence[str]) -> np.ndarray:
    if (units := lmp.extract_global("units")) != "metal":
        raise InputError(f"LAMMPS has `units {units}`. Use `units metal`, which are eV and Å.")
    types = lmp.extract_setting("ntypes")
    if len(elements) != types or not set(elements) <= atomic_numbers.keys():
        raise InputError(
            f"LAMMPS has {types} atom types, and the elements are {elements!r}. Read the atoms "
            "first, and give a list with a chemical symbol for each type."
        )
    return np.array([atomic_numbers[symbol] for symbol in elements])


def _check_run_style(lmp: Any) -> None:
    if lmp.extract_global("respa_levels"):
        raise InputError(
            "LAMMPS has `run_style respa`, which never applies the forces of `fix external`. "
            "Use `run_style verlet`."
        )


def _check_fixes(lmp: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:  # the library gives no fix's style
        path = Path(folder, "fixes")
        lmp.command(f'info fixes out overwrite "{path}"')
        text = path.read_text() if lmp.extract_setting("world_rank") == 0 else ""
    if lmp.extract_setting("world_size") > 1:
        text = _world(lmp).bcast(text)
    styles = re.findall(r"style = ([^\s,]+)", text)
    for name, style in zip(lmp.available_ids("fix"), styles, strict=True):
        if not MAY_COME_FIRST.fullmatch(style):
            raise InputError(
                f"`fix {name}` ({style}) is defined before the potential, and would act before its "
                f"forces are added. Move it into the `with` block, after `unfix {name}` if an "
                "earlier block has left it."
            )


def _box(lmp: Any) -> dict[str, Any]:
    low, high, xy, yz, xz, periodic, _ = lmp.extract_box()
    x, y, z = np.subtract(high, low)
    return {"cell": [[x, 0, 0], [xy, y, 0], [xz, yz, z]], "pbc": periodic}


def _world(lmp: Any) -> Any:
    if (world := lmp.get_mpi_comm()) is None:
        raise InputError("several processes need mpi4py, built on LAMMPS's own MPI. Install it.")
    return world


def _calculation(lmp: Any, calculator: Calculator) -> Callable[[Atoms], divided.Results]:
    """The function of this process's atoms."""
    if lmp.extract_setting("world_size") == 1:
        return partial(_on_one_process, calculator)
    if not isinstance(calculator, PotentialCalculator) or calculator.model is None:
        raise InputError(
            "only a PotentialCalculator of a model.safetensors can run on several processes. Give "
            "one, or start without mpirun."
        )
    if calculator.error_limit is not None:
        raise InputError(
            "error bars need all atoms in one process. Leave error_limit out, or start without "
            "mpirun."
        )
    return partial(divided.calculate, calculator.model, world=_world(lmp))


def _on_one_process(calculator: Calculator, atoms: Atoms) -> divided.Results:
    atoms.calc = calculator
    forces = atoms.get_forces()
    if atoms.pbc.any():
        virial = -atoms.get_stress() * atoms.get_volume()
    else:
        virial = full_3x3_to_voigt_6_stress(atoms.positions.T @ forces)
    return divided.Results(atoms.get_potential_energy(), forces, virial)
