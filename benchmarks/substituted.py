"""Many small crystals of many elements, model-labelled by SevenNet-0.

They are the small structures of the `crystals` data, with their elements replaced, strained and
rattled. The frames are made on first use, in parts, so a run that is stopped goes on where it was.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
import vesin
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii

from benchmarks.acceleration.models import Network, sevennet
from mlip_muon import accelerate
from mlip_muon.files import replacing

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "mlip-muon", "substituted-1")
PARTS = {"validation": 1, "test": 2, "train": 100}
FRAMES = 1000  # in a part
MOST_ATOMS = 6
STRAIN, RATTLE = 0.05, 0.1  # standard deviations; the second in Å
CLOSEST = 0.85, 1.1  # the range of the nearest pair's distance, in sums of covalent radii
VOLUMES = 10, 60  # Å³ an atom
LARGEST_FORCE = 15  # eV/Å; the teacher has seen few beyond it


@cache
def _source(data: Path) -> tuple[dict[str, list[Atoms]], np.ndarray]:
    """The prototypes of each split, and each element's share of the structures that have it."""
    frames = [x for name in ("train", "test") for x in ase.io.read(data / f"{name}.xyz", ":")]
    counts = np.bincount(np.concatenate([np.unique(x.numbers) for x in frames]))
    # One formula's frames are one structure at several pressures, so they stay together.
    small = [x for x in frames if 1 < len(x) <= MOST_ATOMS]
    formulas = sorted({x.get_chemical_formula(empirical=True) for x in small})
    tenth = dict(
        zip(formulas, np.random.default_rng(0).permutation(len(formulas)) % 10, strict=True)
    )
    prototypes: dict[str, list[Atoms]] = {split: [] for split in PARTS}
    for x in small:
        which = tenth[x.get_chemical_formula(empirical=True)]
        prototypes[{0: "validation", 1: "test"}.get(which, "train")].append(x)
    return prototypes, counts / counts.sum()


def _variants(prototypes: list[Atoms], shares: np.ndarray, rng: Any) -> Iterator[Atoms]:
    while True:
        prototype = prototypes[rng.integers(len(prototypes))]
        species, sites = np.unique(prototype.numbers, return_inverse=True)
        numbers = rng.choice(len(shares), len(species), replace=False, p=shares)[sites]
        strain = rng.normal(0, STRAIN, (3, 3))
        cell = prototype.cell.array @ (np.eye(3) + (strain + strain.T) / 2)
        atoms = Atoms(numbers, cell=cell, scaled_positions=prototype.get_scaled_positions(), pbc=1)
        atoms.positions += rng.normal(0, RATTLE, (len(atoms), 3))
        i, j, lengths = vesin.ase_neighbor_list("ijd", atoms, 5.0)
        radii = covalent_radii[numbers]
        scale = rng.uniform(*CLOSEST) / (lengths / (radii[i] + radii[j])).min(initial=2)
        atoms.set_cell(cell * scale, scale_atoms=True)
        if VOLUMES[0] <= atoms.get_volume() / len(atoms) <= VOLUMES[1]:
            yield atoms


@cache
def _teacher() -> Network:
    network = sevennet()
    accelerate(network.model.eval().requires_grad_(False), quiet=True)
    return network


def _labelled(frames: list[Atoms]) -> Iterator[Atoms]:
    model, batch, predict = _teacher()
    energies, forces, stresses = (x.detach().double() for x in predict(model, batch(frames)))
    stresses = -stresses[:, [0, 1, 2, 4, 5, 3]]  # ASE's sign and order
    rows = zip(frames, energies, forces.split([len(x) for x in frames]), stresses, strict=True)
    for atoms, energy, force, stress in rows:
        if force.norm(dim=1).max() <= LARGEST_FORCE:
            labels = {"energy": energy.item(), "forces": force.numpy(), "stress": stress.numpy()}
            atoms.calc = SinglePointCalculator(atoms, **labels)
            yield atoms


def files(data: Path, split: str, parts: int | None = None, folder: Path = CACHE) -> list[Path]:
    """The first parts of a split, or all. `data` is the folder of the `crystals` data."""
    paths = [folder / f"{split}-{k:03}.xyz" for k in range(parts or PARTS[split])]
    folder.mkdir(parents=True, exist_ok=True)
    for k, path in ((k, path) for k, path in enumerate(paths) if not path.exists()):
        prototypes, shares = _source(data)
        rng = np.random.default_rng([list(PARTS).index(split), k])
        variants, frames = _variants(prototypes[split], shares, rng), []
        while len(frames) < FRAMES:
            frames += _labelled([next(variants) for _ in range(32)])
        with replacing(path) as scratch:
            ase.io.write(scratch, frames[:FRAMES], format="extxyz")
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.substituted", description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of data sets; see docs/benchmarks.md.")
    crystals = parser.parse_args().data / "crystals"
    torch.set_num_threads(1)
    for split in PARTS:
        print(f"{split}: {len(files(crystals, split)) * FRAMES} frames in {CACHE}")
