"""Structures, one at a time, from whatever ASE reads."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import filetype, get_ioformat

from mlip_muon.data.databases import read_database
from mlip_muon.data.extxyz import looks_like_xyz, read_extxyz
from mlip_muon.data.programs import survey
from mlip_muon.data.text import lines_of
from mlip_muon.errors import InputError, located

Source = str | PathLike[str] | Atoms
Sources = Source | Iterable[Source]

PROGRAM_OUTPUT = re.compile(r".*-(out|output|gsr)|vasp-xml|castep-.*|gpw|runnerdata")
CONVERT = "If ASE does not know its format, convert it to extended XYZ."


class Structure(NamedTuple):
    origin: str  # a file's name
    where: str  # with the frame's number
    atoms: Atoms
    is_converted: bool = False  # by ASE, from a program's own units and signs


def structures(sources: Sources) -> Iterator[Structure]:
    listed = [sources] if isinstance(sources, str | PathLike | Atoms) else sources
    for number, source in enumerate(listed, start=1):
        if isinstance(source, Atoms):
            _check_current(source, f"frame {number}")
            yield Structure("the given frames", f"frame {number}", source)
        else:
            yield from _of_file(Path(source))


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


def _of_file(path: Path) -> Iterator[Structure]:
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Name the files in it, as in {path / '*.xyz'}. If the folder is "
            "one data set, as DeePMD's are, convert it to extended XYZ."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    frames = _parse(path)
    for number in count(1):
        where = f"{path}, frame {number}"
        with located(where):
            try:
                frame = next(frames, None)
            except InputError:
                raise
            except Exception as error:  # ASE's readers raise whatever they meet
                raise InputError(
                    f"ASE cannot read it ({type(error).__name__}: {error}). Check that the file is "
                    f"whole; text must be UTF-8. {CONVERT if number == 1 else ''}".strip()
                ) from None
        if frame is None:
            if number == 1:
                raise InputError(f"{path} holds no frames that ASE can read. {CONVERT}")
            return
        yield Structure(str(path), where, *frame)


def _parse(path: Path) -> Iterator[tuple[Atoms, bool]]:
    name = str(path.absolute())  # ASE takes a name that starts with "mysql" for a server
    kind = "extxyz" if looks_like_xyz(path) else filetype(name)
    if kind in ("extxyz", "xyz"):
        yield from ((atoms, False) for atoms in read_extxyz(path))
        return
    if kind in ("db", "aselmdb") or (kind == "json" and path.suffix == ".json"):
        yield from ((atoms, False) for atoms in read_database(path))
        return
    # XML is text, though ASE opens it as bytes.
    is_text = kind == "vasp-xml" or not get_ioformat(kind).isbinary
    expected, frames = survey(kind, lines_of(path) if is_text else ()), 0
    for atoms in ase.io.iread(name, format=kind, parallel=False, do_not_split_by_at_sign=True):
        frames += 1
        atoms.info |= expected.info
        yield atoms, bool(PROGRAM_OUTPUT.fullmatch(kind))
    if frames < expected.frames:
        raise InputError("the file ends inside it. Finish the run, or remove this step.")
