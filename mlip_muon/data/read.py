"""Read checked frames, one at a time, from whatever ASE reads."""

import logging
from collections.abc import Iterable, Iterator
from itertools import count
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import ase.db
import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import filetype, open_with_compression

from mlip_muon.data.config import ENERGY_UNITS, LENGTH_UNITS, ReadConfig
from mlip_muon.data.extxyz import looks_like_xyz, read_extxyz
from mlip_muon.data.labels import KINDS, Label, find_labels, stored_values
from mlip_muon.data.limits import check_atom_count
from mlip_muon.data.neighbours import check_geometry, stress_volume
from mlip_muon.errors import InputError, located, nearest

Source = str | PathLike[str] | Atoms
Sources = Source | Iterable[Source]

# What begins a frame in formats whose last frame ASE drops without a word if it is cut short.
FRAME_MARKS = {"vasp-out": b"TOTAL-FORCE", "vasp-xml": b"<calculation>"}

logger = logging.getLogger("mlip_muon")


class Frame(NamedTuple):
    """A structure and its labels, in eV and Å."""

    where: str
    atoms: Atoms
    labels: dict[str, Label]


def read_frames(sources: Sources, config: ReadConfig) -> Iterator[Frame]:
    """Every frame of the files and `Atoms`, or an error that names the first that is unusable."""
    keys: set[str] = set()
    kinds: set[str] = set()
    for where, atoms in _structures(sources):
        present = [key for key, _ in stored_values(atoms)]
        keys.update(present)
        with located(where):
            frame = _frame(where, atoms, config, present)
        kinds.update(frame.labels)
        yield frame
    if not keys:
        raise InputError("no frames were given.")
    for kind in (*KINDS, "virial"):
        if (key := getattr(config, f"{kind}_key")) and key not in keys:
            raise InputError(f"--{kind}-key: no frame has {key!r}. {nearest(key, sorted(keys))}")
    for kind, stem in ("energy", "energy"), ("forces", "force"):
        if kind not in kinds and (likely := sorted(k for k in keys if stem in k.lower())):
            logger.warning(
                "No %s was read. To use %s, give --%s-key.", kind, " or ".join(likely), kind
            )


def _frame(where: str, given: Atoms, config: ReadConfig, present: list[str]) -> Frame:
    check_atom_count(len(given))
    energy, length = ENERGY_UNITS[config.energy_unit], LENGTH_UNITS[config.length_unit]
    atoms = Atoms(given.numbers, given.positions * length, cell=given.cell * length, pbc=given.pbc)
    check_geometry(atoms)
    labels = find_labels(given, stress_volume(given), config)
    if not labels:
        others = (
            ", ".join(k for k in present if k not in ("numbers", "positions")) or "nothing else"
        )
        raise InputError(
            f"it has no labels: no energy, forces or stress. It holds {others}. Name the labels "
            "with --energy-key and --forces-key, or remove the frame."
        )
    factors = {"energy": energy, "forces": energy / length, "stress": energy / length**3}
    return Frame(where, atoms, {k: Label(key, x * factors[k]) for k, (key, x) in labels.items()})


def _structures(sources: Sources) -> Iterator[tuple[str, Atoms]]:
    listed = [sources] if isinstance(sources, str | PathLike | Atoms) else sources
    for number, source in enumerate(listed, start=1):
        if isinstance(source, Atoms):
            _check_current(source, f"frame {number}")
            yield f"frame {number}", source
        else:
            yield from _file_structures(Path(source))


def _check_current(atoms: Atoms, where: str) -> None:
    """A calculator that several `Atoms` share holds the results of the last alone."""
    computed = getattr(atoms.calc, "atoms", None)
    if computed is not None and not (
        np.array_equal(computed.numbers, atoms.numbers)
        and np.allclose(computed.positions, atoms.positions, rtol=0, atol=1e-10)
        and np.allclose(computed.cell, atoms.cell, rtol=0, atol=1e-10)
    ):
        raise InputError(
            f"{where}: its calculator holds the results of another structure. Give each frame a "
            "SinglePointCalculator with its own."
        )


def _file_structures(path: Path) -> Iterator[tuple[str, Atoms]]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    structures = _parse(path)
    for number in count(1):
        where = f"{path}, frame {number}"
        with located(where):
            try:
                atoms = next(structures, None)
            except InputError:
                raise
            except Exception as error:  # ASE's readers raise whatever they meet
                raise InputError(
                    f"ASE cannot read it ({type(error).__name__}: {error}). Check that the file is "
                    "whole, and in a format that ASE knows; text must be UTF-8."
                ) from None
        if atoms is None:
            if number == 1:
                raise InputError(f"{path} holds no frames. Check that it is the right file.")
            return
        yield where, atoms


def _parse(path: Path) -> Iterator[Atoms]:
    name = str(path.absolute())  # ASE takes a name that starts with "mysql" for a server
    kind = "extxyz" if looks_like_xyz(path) else filetype(name)
    if kind in ("extxyz", "xyz"):
        yield from read_extxyz(path)
        return
    if kind == "db":
        if path.suffix == ".db" and path.stat().st_size % 512:  # SQLite would fill in zeros
            raise InputError("the database ends inside a page. It is truncated: copy it again.")
        rows = ase.db.connect(name, use_lock_file=False).select()
        yield from (row.toatoms(add_additional_information=True) for row in rows)
        return
    frames = 0
    for atoms in ase.io.iread(name, format=kind, parallel=False, do_not_split_by_at_sign=True):
        frames += 1
        yield atoms
    if kind in FRAME_MARKS:
        with open_with_compression(name, "rb") as file:
            if sum(FRAME_MARKS[kind] in line for line in file) > frames:
                raise InputError("the file ends inside it. Finish the run, or remove this step.")
