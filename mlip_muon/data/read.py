"""Read checked frames, one at a time, in eV and Å."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ase import Atoms

from mlip_muon.data.config import QUANTITIES, ReadConfig
from mlip_muon.data.declared import DEFAULT_HEAD, Warn, text_of
from mlip_muon.data.doubts import Doubts
from mlip_muon.data.labels import KINDS, Finder, Label, info_of, stored_values
from mlip_muon.data.limits import check_atom_count
from mlip_muon.data.neighbours import check_geometry
from mlip_muon.data.sources import Sources, Structure, structures
from mlip_muon.errors import InputError, located, nearest

LIKELY = {"energy": "energy", "forces": "force|grad", "stress": "stress|virial"}
NO_LABEL = re.compile("unit|weight|^(stresses|virials)$", re.IGNORECASE)

logger = logging.getLogger("mlip_muon")


class Frame(NamedTuple):
    """A structure and its labels, in eV and Å. It has none if all their weights are 0."""

    where: str
    atoms: Atoms
    labels: dict[str, Label]
    head: str | None
    config_type: str | None


def read_frames(sources: Sources, config: ReadConfig, literal: bool = False) -> Iterator[Frame]:
    """Every frame of the files and `Atoms`, or an error that names the first that is unusable.

    `literal` passes over what a file declares, as the runs of checkpoint format 3 did.
    """
    keys: set[str] = set()
    kinds: set[str] = set()
    warn: Warn = cache(logger.warning)  # each remark once
    doubts = Doubts(warn)
    given = structures(sources)
    for structure in given if literal else _of_one_head(given, config.head, warn):
        present = [key for key, _ in stored_values(structure.atoms)]
        keys.update(present)
        with located(structure.where):
            frame = _frame(structure, config, present, warn, literal)
            doubts.see(structure.origin, frame.atoms, frame.labels)
        kinds.update(frame.labels)
        yield frame
    if not keys:
        raise InputError("no frames were given.")
    doubts.finish()
    for kind in (*KINDS, "virial"):
        if (key := getattr(config, f"{kind}_key")) and key not in keys:
            raise InputError(f"--{kind}-key: no frame has {key!r}. {nearest(key, sorted(keys))}")
    for kind in (kind for kind in KINDS if kind not in kinds):
        likely = [k for k in keys if re.search(LIKELY[kind], k.lower()) and not NO_LABEL.search(k)]
        if names := sorted(set(likely) - {kind, "virial"}):
            option = f"--{kind}-key" + " or --virial-key" * (kind == "stress")
            warn(f"No {kind} was read. To use {' or '.join(names)}, give {option}.")


def _of_one_head(given: Iterator[Structure], chosen: str | None, warn: Warn) -> Iterator[Structure]:
    """Each head is a level of theory, with an energy of its own."""
    counts: dict[str, int] = {}
    for structure in given:
        head = text_of(info_of(structure.atoms), "head") or DEFAULT_HEAD
        counts[head] = counts.get(head, 0) + 1
        if head == chosen or (chosen is None and len(counts) == 1):
            yield structure
    if chosen is None and len(counts) > 1:
        heads = ", ".join(f"{head} ({count} frames)" for head, count in counts.items())
        raise InputError(f"the frames are of several heads: {heads}. Choose one with --head NAME.")
    if chosen is not None and counts and chosen not in counts:
        raise InputError(f"--head: no frame has the head {chosen!r}. {nearest(chosen, counts)}")
    if chosen is not None and (others := sum(counts.values()) - counts.get(chosen, 0)):
        warn(f"{others} frames are not of the head {chosen}, and are left out.")


def _frame(
    structure: Structure, config: ReadConfig, present: list[str], warn: Warn, literal: bool
) -> Frame:
    given, info = structure.atoms, info_of(structure.atoms)
    check_atom_count(len(given))
    if structure.is_converted and not literal and (config.units or config.stress_sign != "ase"):
        warn("ASE converts a program's output itself, so options for units and sign skip it.")
        config = replace(config, stress_sign="ase", **{f"{x}_unit": None for x in QUANTITIES})  # type: ignore[arg-type]
    finder = Finder(given, config, warn, literal)
    length = finder.units.size("length")
    atoms = Atoms(given.numbers, given.positions * length, cell=given.cell * length, pbc=given.pbc)
    check_geometry(atoms)
    labels = finder.labels()
    if not (labels or finder.has_unused):
        others = (
            ", ".join(k for k in present if k not in ("numbers", "positions")) or "nothing else"
        )
        raise InputError(
            f"it has no labels: no energy, forces or stress. It holds {others}. Name the labels "
            "with --energy-key and --forces-key, remove the frame, or convert the file to extended "
            "XYZ with its labels."
        )
    return Frame(
        structure.where, atoms, labels, text_of(info, "head"), text_of(info, "config_type")
    )
