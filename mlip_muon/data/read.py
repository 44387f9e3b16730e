"""Read checked frames, one at a time, in eV and Å."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ase import Atoms

from mlip_muon.data.config import QUANTITIES, ReadConfig
from mlip_muon.data.declared import Warn, text_of
from mlip_muon.data.doubts import Doubt, Doubts
from mlip_muon.data.labels import KINDS, Finder, Label, info_of, stored_values
from mlip_muon.data.limits import check_atom_count
from mlip_muon.data.neighbours import check_geometry
from mlip_muon.data.sources import Sources, Structure, structures
from mlip_muon.data.states import Surface
from mlip_muon.errors import InputError, located, nearest

logger = logging.getLogger("mlip_muon")


class Frame(NamedTuple):
    """A structure and its labels, in eV and Å. It has none if all their weights are 0."""

    origin: str  # a file's name
    where: str  # with the frame's number
    atoms: Atoms
    labels: dict[str, Label]
    named: frozenset[str]  # the quantities whose unit is known, and not assumed
    head: str | None
    config_type: str | None


def warn_of(kind: str, message: str) -> None:
    """What is done with a doubt where no model comes of it."""
    logger.warning(message[0].upper() + message[1:])


def read_frames(sources: Sources, config: ReadConfig, doubt: Doubt = warn_of) -> Iterator[Frame]:
    """Every frame of the files and `Atoms`, or an error that names the first that is unusable."""
    keys: set[str] = set()
    warn: Warn = cache(logger.warning)  # each remark once
    surface, doubts = Surface(config, warn), Doubts(config, doubt)
    for structure in structures(sources):
        doubts.turn_to(structure.origin)
        with located(structure.where):
            if not surface.takes(structure.atoms, structure.where):
                continue
            frame, unread = _frame(structure, config, warn)
            doubts.see(frame.where, frame.atoms, frame.labels, frame.named, unread)
        keys.update(key for key, _ in stored_values(structure.atoms))
        yield frame
    surface.finish()
    if not keys:
        raise InputError("no frames were given.")
    for kind in (*KINDS, "virial"):
        if (key := getattr(config, f"{kind}_key")) and key not in keys:
            raise InputError(f"--{kind}-key: no frame has {key!r}. {nearest(key, sorted(keys))}")
    doubts.finish()


def _frame(
    structure: Structure, config: ReadConfig, warn: Warn
) -> tuple[Frame, dict[str, list[str]]]:
    """With the keys that may hold the labels that it lacks."""
    given, info = structure.atoms, info_of(structure.atoms)
    check_atom_count(len(given))
    finder = Finder(given, config, warn, structure.is_converted)
    length = finder.units.size("length")
    atoms = Atoms(given.numbers, given.positions * length, cell=given.cell * length, pbc=given.pbc)
    check_geometry(atoms)
    labels = finder.labels()
    if not (labels or finder.has_unused):
        others = ", ".join(k for k, _ in finder.stored if k not in ("numbers", "positions"))
        raise InputError(
            f"it has no labels: no energy, forces or stress. It holds {others or 'nothing else'}. "
            "Name the labels with --energy-key and --forces-key, remove the frame, or convert the "
            "file to extended XYZ with its labels."
        )
    named = frozenset(QUANTITIES if structure.is_converted else finder.units.named)
    texts = text_of(info, "head"), text_of(info, "config_type")
    frame = Frame(structure.origin, structure.where, atoms, labels, named, *texts)
    return frame, {kind: finder.candidates(kind) for kind in KINDS if kind not in labels}
