"""Labelled graphs, built once and kept on disk."""

import hashlib
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from torch.utils.data import DataLoader

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.doubts import Doubt
from mlip_muon.data.graph import Graph, Labels
from mlip_muon.data.labels import KINDS
from mlip_muon.data.likeness import SKETCH, Sketcher
from mlip_muon.data.neighbours import checked_pairs, stress_volume
from mlip_muon.data.read import Frame, read_frames, warn_of
from mlip_muon.data.sources import Sources
from mlip_muon.errors import InputError, located


class Record(NamedTuple):
    """What is kept in memory of a frame. A missing label is NaN."""

    offset: int
    atoms: int
    pairs: int
    volume: float
    energy: float
    forces_squared: float  # summed over atoms and components
    stress: np.ndarray


_ROW = np.dtype(
    [(name, "i8") for name in Record._fields[:3]]
    + [(name, "f8") for name in Record._fields[3:6]]
    + [("stress", "f8", 6)]
)


def check_elements(numbers: Sequence[int] | np.ndarray, known: Sequence[int]) -> None:
    """Refuse atomic numbers that a model was not trained on."""
    if unseen := sorted(set(np.unique(numbers)) - set(known)):
        raise InputError(
            f"the model has not seen {', '.join(chemical_symbols[z] for z in unseen)}; it knows "
            f"{', '.join(chemical_symbols[z] for z in known)}. Train one on all the elements."
        )


def on_device(load: Callable[[Any], Any], batches: Any, device: torch.device) -> Iterator[Any]:
    """The tensors, graphs and labels that `load` gives for each batch of indices.

    From pinned memory no copy blocks, so the next batch is read while a GPU works on the last.
    """
    is_gpu, own = device.type == "cuda", torch.Generator()  # torch's global one stays as it is
    for parts in DataLoader(batches, None, collate_fn=load, pin_memory=is_gpu, generator=own):
        yield [part.to(device, non_blocking=is_gpu) for part in parts]


class Dataset:
    """The frames of files or `Atoms`, with their neighbour lists.

    Per-atom data live in a temporary file, so memory grows by under a kilobyte a frame.

    Args:
        sources: Paths and `Atoms`.
        cutoff: In Å.
        config: Keys and units.
        elements: If given, a frame with any other atomic number is refused.
        dtype: Of the edge vectors and forces.
        doubt: What to do where the labels seem not to be meant. By default, warn.

    Attributes:
        composition: [frames, atomic numbers]: how many atoms of each.
        weights: [frames, 3]: those of the energy, the forces and the stress; 0 without the label.
        checksums: [frames]: of each one's atoms and cell, whatever its labels.
        origins, places: Each frame's file, and that with its number.
        assumed: The files whose forces are in eV/Å only since nothing says otherwise.
    """

    def __init__(
        self,
        sources: Sources,
        cutoff: float,
        config: ReadConfig | None = None,
        elements: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        doubt: Doubt = warn_of,
    ) -> None:
        self.cutoff, self._config, self._doubt = cutoff, config or ReadConfig(), doubt
        self._real = torch.empty(0, dtype=dtype).numpy().dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # with no flush, which a full disk fails
        self._digest = hashlib.sha256()
        self.keys: dict[str, dict[str, None]] = {kind: {} for kind in KINDS}
        self.records, self.weights = np.empty(0, _ROW), np.empty((0, len(KINDS)))
        self.composition = np.empty((0, len(chemical_symbols)), np.int32)
        self.config_types: list[str | None] = []
        self.origins: list[str] = []
        self.places: list[str] = []
        self.assumed: set[str] = set()
        self.sketches, self.checksums = np.empty(0, SKETCH), np.empty(0, np.int64)
        self._head: str | None = None
        self.extend(sources, elements)

    def extend(self, sources: Sources, elements: Sequence[int] | None = None) -> None:
        """Read more frames, as the first were read."""
        records, compositions, weights = [], [], []
        sketches, checksums, sketcher = bytearray(), bytearray(), Sketcher(self.cutoff)
        self._file.seek(0, os.SEEK_END)
        for frame in read_frames(sources, self._config, self._doubt):
            with located(frame.where):
                if elements is not None:
                    check_elements(frame.atoms.numbers, elements)
                is_other = len(self) and frame.head and self._head not in (None, frame.head)
                if is_other and not self._config.trust_labels:
                    raise InputError(f"its head is {frame.head}, not {self._head}. Give --head.")
                record, sketch = self._store(frame, sketcher)
            records.append(record)
            sketches += np.array(sketch, SKETCH).tobytes()
            geometry = frame.atoms.numbers, frame.atoms.positions, frame.atoms.cell.array
            checksums += hashlib.sha256(b"".join(x.tobytes() for x in geometry)).digest()[:8]
            self.origins.append(frame.origin)
            self.places.append(frame.where)
            if "forces" in frame.labels and "forces" not in frame.named:
                self.assumed.add(frame.origin)
            compositions.append(np.bincount(frame.atoms.numbers).astype(np.int32))
            weights.append([frame.labels[k].weight if k in frame.labels else 0.0 for k in KINDS])
            self.config_types.append(frame.config_type and sys.intern(frame.config_type))
            self._head = frame.head or self._head
            for kind, label in frame.labels.items():
                self.keys[kind][label.key] = None
                if label.weight != 1:
                    self._digest.update(f"{kind} {label.weight}".encode())
        self.composition = np.pad(self.composition, ((0, len(records)), (0, 0)))
        for row, counts in zip(self.composition[len(self) :], compositions, strict=True):
            row[: len(counts)] = counts
        self.records = np.concatenate([self.records, np.array(records, dtype=_ROW)])
        self.weights = np.concatenate([self.weights, weights])
        self.sketches = np.concatenate([self.sketches, np.frombuffer(sketches, SKETCH)])
        self.checksums = np.concatenate([self.checksums, np.frombuffer(checksums, "<i8")])

    def __len__(self) -> int:
        return len(self.records)

    @property
    def fingerprint(self) -> str:
        """Equal for equal structures and labels in equal order, whatever the files are called."""
        return self._digest.hexdigest()

    def formulas(self) -> np.ndarray:
        """[frames]: equal numbers for frames of the same atoms."""
        known: dict[bytes, int] = {}
        return np.array([known.setdefault(x.tobytes(), len(known)) for x in self.composition])

    def _store(self, frame: Frame, sketcher: Sketcher) -> tuple[Record, tuple[np.ndarray, ...]]:
        atoms = frame.atoms
        pairs, vectors = checked_pairs(atoms, self.cutoff)
        energy, forces, stress = (
            frame.labels[kind].value if kind in frame.labels else np.full(shape, np.nan)
            for kind, shape in zip(KINDS, [(), (len(atoms), 3), (6,)], strict=True)
        )
        for array in (
            atoms.numbers,
            atoms.positions,
            atoms.cell.array,
            atoms.pbc,
            energy,
            forces,
            stress,
        ):
            self._digest.update(array.tobytes())
        offset = self._file.tell()
        reals = np.concatenate([vectors, forces]).astype(self._real)
        integers = np.concatenate([pairs.ravel(), atoms.numbers]).astype(np.int32)
        geometry = np.vstack([atoms.pbc, atoms.cell.array, atoms.positions])
        try:
            self._file.write(reals.tobytes() + integers.tobytes() + geometry.tobytes())
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"its neighbours cannot be stored in {tempfile.gettempdir()} ({error.strerror}). "
                "Point TMPDIR at a disk with room."
            ) from None
        measures = float(energy), np.square(forces).sum()
        record = Record(offset, len(atoms), len(pairs), stress_volume(atoms), *measures, stress)
        return record, sketcher.sketch(atoms, pairs, np.linalg.norm(vectors, axis=1), forces)

    def _load(self, offset: int, atoms: int, pairs: int) -> tuple[np.ndarray, ...]:
        """A frame's pairs, atomic numbers, edge vectors and forces."""
        reals = np.empty((pairs + atoms, 3), self._real)
        integers = np.empty(2 * pairs + atoms, np.int32)
        self._file.seek(offset)
        self._file.readinto(reals.data)
        self._file.readinto(integers.data)
        indices, numbers = integers[: 2 * pairs].astype(np.int64), integers[2 * pairs :]
        return indices.reshape(pairs, 2), numbers.astype(np.int64), reals[:pairs], reals[pairs:]

    def forces(self, index: int) -> np.ndarray:
        """[atoms, 3] in eV/Å; NaN if the frame has none."""
        return self._load(*self.records[index].tolist()[:3])[3]

    def structure(self, index: int) -> Atoms:
        """A frame without its labels."""
        _, numbers, *_ = self._load(*self.records[index].tolist()[:3])
        geometry = np.empty((4 + len(numbers), 3))
        self._file.readinto(geometry.data)
        return Atoms(numbers, geometry[4:], cell=geometry[1:4], pbc=geometry[0] > 0)

    def batch(self, indices: Sequence[int] | np.ndarray) -> tuple[Graph, Labels]:
        """These frames as one graph, with their labels."""
        from mlip_muon.data.batch import join_pairs  # torch-geometric takes seconds to import

        rows = self.records[np.asarray(indices)]
        pairs, *columns = zip(*(self._load(*row[:3]) for row in rows.tolist()), strict=True)
        numbers, vectors, forces = (torch.from_numpy(np.concatenate(x)) for x in columns)
        volumes, energy = (torch.from_numpy(rows[k].copy()) for k in ("volume", "energy"))
        frames = torch.from_numpy(np.arange(len(rows)).repeat(rows["atoms"]))
        graph = Graph(numbers, frames, join_pairs(pairs, rows["atoms"].tolist()), vectors, volumes)
        return graph, Labels(energy, forces, torch.from_numpy(rows["stress"].astype(self._real)))

    def partition(
        self, indices: np.ndarray, frames: int, edges: int | None = None
    ) -> list[np.ndarray]:
        """Cut `indices` into batches of at most so many frames and edges.

        A frame with more edges than that is a batch by itself.
        """
        cuts, size, total = [], 0, 0
        for position, count in enumerate((2 * self.records["pairs"][indices]).tolist()):
            if size == frames or (size and edges and total + count > edges):
                cuts.append(position)
                size = total = 0
            size, total = size + 1, total + count
        return np.split(indices, cuts)
