"""The expected size of a trained model's force errors, from its curvature."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from ase import Atoms
from torch import Tensor, nn

from mlip_muon.data.config import ReadConfig
from mlip_muon.data.dataset import check_elements
from mlip_muon.data.labels import Finder
from mlip_muon.data.neighbours import check_geometry
from mlip_muon.errors import InputError, check_range, located
from mlip_muon.optim._torch import full_precision
from mlip_muon.sensitivity import calibration, choosing, surroundings
from mlip_muon.sensitivity.calibration import Calibration, Measured
from mlip_muon.sensitivity.known_elements import known_elements
from mlip_muon.sensitivity.probes import Forces, checked_forces, probe
from mlip_muon.sensitivity.subspace import Subspace, free_directions
from mlip_muon.sensitivity.surroundings import Neighbourhood, Surroundings
from mlip_muon.tensor_file import fingerprint, read_tensors, write_tensors

FORMAT, KEY = 2, "mlip_muon_error_bars"
DRAWS, SLOTS, PROBES = 11, 4096, 640
RIDGE = 0.003  # beside probes of length 1
STEP = 1e-3  # of each tensor's size: forces answer linearly, and well above float32's rounding
FEWEST_FRAMES, ENOUGH_FRAMES, MOST_FRAMES = 5, 20, 50  # for the calibration
STRAYS = 5


class ErrorBars:
    """How wrong a trained model's forces are likely to be, atom by atom.

    It draws small changes of the weights that the training frames would hardly notice. Where these
    do move a force, the data have not fixed it. The bars also grow where an atom's surroundings are
    unlike any in those frames. The model's own weights are never written.

    Args:
        model: The trained network. Its trainable weights count, or all if none is.
        forces: `forces(atoms)` gives this model's forces, [atoms, 3] in eV/Å, with their graph.
        training_frames: What it was trained on. They need no labels.
        probes: Backward passes to spend, on at most half as many frames.
        seed: Of the frames, the probes and the draws.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        forces: Forces,
        training_frames: Iterable[Atoms],
        *,
        probes: int = PROBES,
        seed: int = 0,
    ) -> None:
        check_range("probes", probes, 2, SLOTS)
        frames = _listed(training_frames, "training frames")
        chosen, seen = choosing.sample(frames, probes // 2, seed)
        weights = {n: p for n, p in model.named_parameters() if p.is_floating_point() and p.numel()}
        names = [name for name, p in weights.items() if p.requires_grad] or list(weights)
        if not names:
            raise InputError("the model has no weights. Give the network that forces(atoms) calls.")
        self._bind(model, forces, names, known_elements(model) or seen, seed, SLOTS)
        generator = torch.Generator().manual_seed(seed)
        with self._thawed():
            found = self._probes(frames, chosen, probes, generator)
        self._draws = free_directions(found, DRAWS, RIDGE, generator).float()
        self._surroundings: Surroundings | None = surroundings.fit([frames[k] for k in chosen])

    def _bind(
        self,
        model: nn.Module,
        forces: Forces,
        names: list[str],
        elements: Iterable[int],
        seed: int,
        slots: int,
    ) -> None:
        self._model, self._forces, self._names, self._seed = model, forces, names, seed
        self._elements, self._fingerprint = sorted(map(int, elements)), fingerprint(model)
        weights = dict(model.named_parameters())
        self._subspace = Subspace([weights[name] for name in names], slots, seed)
        self._calibration: Calibration | None = None
        self._limit: float | None = None
        self._edge = 1.0  # of the training and validation frames, as `Measured.distances`
        if any(p.element_size() < 4 for p in self._subspace.weights):
            raise InputError(
                "the weights have 16 bits, whose rounding would hide the small changes that error "
                "bars make. Call model.float() first."
            )

    @contextmanager
    def _thawed(self) -> Iterator[None]:
        frozen = [p for p in self._subspace.weights if not p.requires_grad]
        try:
            for p in frozen:
                p.requires_grad_(True)
            with full_precision(self._subspace.weights[0].device):
                yield
        finally:
            for p in frozen:
                p.requires_grad_(False)

    def _probes(
        self, frames: Sequence[Atoms], chosen: list[int], count: int, generator: torch.Generator
    ) -> Tensor:
        """[count, slots], of length 1, so that gentle frames count as much as violent ones."""
        rows = []
        for k, index in enumerate(chosen):
            with located(f"training frame {index + 1}"):
                check_geometry(frames[index])
                forces = checked_forces(self._forces, frames[index])
                if k == 0:
                    _check_repeats(forces, checked_forces(self._forces, frames[index]))
                for _ in range(k, count, len(chosen)):
                    rows.append(
                        self._subspace.project(probe(forces, self._subspace.weights, generator))
                    )
                _check_finite(rows[-1])
        found = torch.stack(rows)
        lengths = found.norm(dim=1, keepdim=True)
        # What symmetry makes zero is rounding, and must not be blown up.
        return found / lengths.clamp(min=max(1e-3 * lengths.mean().item(), 1e-300))

    def _respond(self, atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
        """The forces [atoms, 3], and their change along each draw [draws, atoms, 3]."""

        def evaluated() -> Tensor:
            return checked_forces(self._forces, atoms, needs_graph=False).detach().cpu().double()

        with full_precision(self._subspace.weights[0].device):  # TF32 rounds by more than `STEP`
            forces, moved = evaluated(), []
            for draw in self._draws:
                with self._subspace.moved(STEP * draw):
                    moved.append(evaluated())
        changes = _check_finite(torch.stack(moved) - forces)
        if changes.abs().max() < 1e-5 * forces.abs().max():  # are they another model's forces?
            with self._thawed():
                probe(
                    checked_forces(self._forces, atoms), self._subspace.weights, torch.Generator()
                )
        return forces.numpy(), changes.numpy() / STEP

    def _added(self, atoms: Atoms, forces: np.ndarray) -> np.ndarray:
        """[atoms]: how far the forces that a simulation gets are from these of the network."""
        return np.zeros(len(atoms))

    def _measured(self, atoms: Atoms, forces: np.ndarray, changes: np.ndarray) -> Measured:
        spreads, nothing = np.sqrt(np.square(changes).sum(2).mean(0)), np.zeros(len(atoms))
        if self._surroundings is None:  # as format 1 has it
            return Measured(atoms.numbers, spreads, nothing, nothing)
        around = Neighbourhood(atoms)
        distances = self._surroundings.distances(around)
        # A force is a sum over pairs, so neighbours err together, and a few draws are noisy.
        spreads = np.sqrt(spreads * around.rms(spreads))
        return Measured(atoms.numbers, spreads, distances, self._added(atoms, forces))

    def _bars(self, found: Measured) -> np.ndarray:
        bars = self._calibrated().bars(found.spreads, found.numbers) * found.growth
        if self._limit is not None:
            bars = np.hypot(bars, calibration.least_bar(found.distances / self._edge, self._limit))
        return np.hypot(bars, found.added)

    def _check(self, frames: dict[str, Atoms]) -> None:
        """Before any is evaluated. The keys name the frames."""
        if fingerprint(self._model) != self._fingerprint:
            raise InputError(
                "the model's weights have changed, so these are the error bars of another model. "
                "Make new ones."
            )
        for name, atoms in frames.items():
            with located(name):
                if not isinstance(atoms, Atoms) or not len(atoms):
                    raise InputError("it holds no atoms. Give an ase.Atoms that has some.")
                check_elements(atoms.numbers, self._elements)
                check_geometry(atoms)

    @torch.inference_mode(False)
    def calibrate(
        self, validation_frames: Iterable[Atoms], training_frames: Iterable[Atoms] | None = None
    ) -> Self:
        """Fit the bars to the errors on up to 50 frames with forces, which did not train.

        If they are fewer than 20, `training_frames` with forces make up the number. The
        most unusual of those also count towards the `limit`.
        """
        validation = _listed(validation_frames, "validation frames")
        training = [] if training_frames is None else _listed(training_frames, "training frames")
        frames = self._sample(validation, "validation frame", MOST_FRAMES)
        validating = len(frames)
        frames |= self._sample(training, "training frame", max(ENOUGH_FRAMES - validating, 0))
        self._check(frames)
        labels = [_label(name, atoms) for name, atoms in frames.items()]
        if len(frames) < FEWEST_FRAMES:
            raise InputError(
                f"{len(frames)} frames cannot calibrate error bars. Give at least {FEWEST_FRAMES} "
                "validation frames, or training_frames with forces beside them."
            )
        measured, errors = [], []
        for (name, atoms), label in zip(frames.items(), labels, strict=True):
            with located(name):
                forces, changes = self._respond(atoms)
            measured.append(self._measured(atoms, forces, changes))
            errors.append(np.linalg.norm(forces - label, axis=1))
        self._calibration, self._limit = calibration.fit_frames(measured, errors, validating), None
        if self._surroundings is not None:
            # Validation frames may lie past the training frames, and their like must not stop.
            self._edge = surroundings.edge([x.distances for x in measured], 0.9)
            for atoms in self._strays(training, self._surroundings):
                measured.append(self._measured(atoms, *self._respond(atoms)))
            self._limit = calibration.LIMIT * float(max(self._bars(x).max() for x in measured))
        return self

    def _strays(self, training: Sequence[Atoms], known: Surroundings) -> list[Atoms]:
        """The most unusual frames. A few validation frames seldom hold one, and a run will."""
        frames = list(self._sample(training, "training frame", PROBES // 2).values())
        return sorted(frames, key=lambda x: -known.distances(Neighbourhood(x)).max())[:STRAYS]

    def _sample(self, frames: Sequence[Atoms], what: str, count: int) -> dict[str, Atoms]:
        chosen = choosing.sample(frames, count, self._seed)[0]
        return {f"{what} {k + 1}": frames[k] for k in sorted(chosen)}

    @property
    def limit(self) -> float:
        """In eV/Å: three times the greatest bar on the calibration's frames."""
        self._calibrated()
        if self._limit is None:
            raise InputError(
                "these error bars are from an older release, and record no limit. Give one in "
                "eV/Å, or make new bars: `mlip-muon refresh` does it for a model.safetensors."
            )
        return self._limit

    def _calibrated(self) -> Calibration:
        if self._calibration is None:
            raise InputError("the bars have no scale yet. Call calibrate(validation_frames) first.")
        return self._calibration

    @torch.inference_mode(False)
    def __call__(self, atoms: Atoms) -> np.ndarray:
        """[atoms]: the expected length of each force's error in eV/Å, for 12 force evaluations."""
        self._calibrated()
        self._check({"the structure": atoms})
        return self._bars(self._measured(atoms, *self._respond(atoms)))

    def factor(self, confidence: float = 0.9) -> float:
        """This share of the errors lie below the bars times the result."""
        check_range("confidence", confidence, 0.01, 0.99)
        return float(np.interp(100 * confidence, range(101), self._calibrated().quantiles))

    @torch.inference_mode(False)
    def select(self, candidates: Iterable[Atoms], count: int) -> list[int]:
        """The indices of `count` frames that are uncertain and unlike each other, best first."""
        pool = _listed(candidates, "candidates")
        if not (isinstance(count, int | np.integer) and 1 <= count <= len(pool)):
            raise InputError(
                f"count is {count}, and there are {len(pool)} candidates. Choose a whole number "
                f"from 1 to {len(pool)}."
            )
        frames = {f"candidate {k + 1}": atoms for k, atoms in enumerate(pool)}
        self._check(frames)
        sizes, signatures = [], []
        for name, atoms in frames.items():
            with located(name):
                forces, changes = self._respond(atoms)
            has_scale = self._limit is not None
            size = self._bars(self._measured(atoms, forces, changes)) if has_scale else changes
            sizes.append(np.sqrt(np.square(size).mean()))
            signatures.append(choosing.signature(changes))
        return choosing.most_useful(np.array(sizes), np.array(signatures), count)

    def save(self, path: str | PathLike[str]) -> None:
        """As safetensors, of 180 kB and 21 kB for each element, whatever the model."""
        arrays = self._calibration._asdict() if self._calibration else {}
        arrays |= self._surroundings._asdict() if self._surroundings else {}
        tensors = {"draws": self._draws} | {k: torch.from_numpy(x) for k, x in arrays.items()}
        header = {"format": FORMAT, "weights": self._fingerprint, "names": self._names}
        header |= {"elements": self._elements, "seed": self._seed}
        header |= {"limit": self._limit, "edge": self._edge}
        write_tensors(path, KEY, header, tensors)

    @classmethod
    def load(cls, path: str | PathLike[str], model: nn.Module, forces: Forces) -> Self:
        """The bars that were saved for this very model. Nothing in the file is executed."""
        if not Path(path).is_file():
            raise InputError(f"{path} is not a file. Give the path of saved error bars.")
        with read_tensors(path, KEY, FORMAT, "a file of error bars") as (header, tensors):
            if header["weights"] != fingerprint(model):
                raise InputError(
                    f"{path} holds the error bars of another model. Use those that were saved "
                    "with this one, or make new ones."
                )
            bars = cls.__new__(cls)
            bars._draws = tensors.pop("draws")
            settings = header["names"], header["elements"], header["seed"], bars._draws.shape[1]
            bars._bind(model, forces, *settings)
            bars._limit, bars._edge = header.get("limit"), header.get("edge", 1.0)
            bars._calibration, bars._surroundings = (
                _stored(Calibration, tensors),
                _stored(Surroundings, tensors),
            )
        return bars


def _listed(frames: Iterable[Atoms], what: str) -> Sequence[Atoms]:
    if isinstance(frames, str | PathLike):
        raise InputError(f"the {what} are a path. Give ase.io.read(path, ':') instead.")
    frames = [frames] if isinstance(frames, Atoms) else frames
    frames = frames if isinstance(frames, Sequence) else list(frames)
    if not frames:
        raise InputError(f"there are no {what}. Give a list of ase.Atoms that is not empty.")
    return frames


def _stored(kind: Any, tensors: dict[str, Tensor]) -> Any:
    """The named tuple of arrays, if the file has it."""
    return kind(*(tensors[k].numpy() for k in kind._fields)) if kind._fields[0] in tensors else None


def _label(name: str, atoms: Atoms) -> np.ndarray:
    with located(name):
        labels = Finder(atoms, ReadConfig(), lambda _: None, False).labels()
        if "forces" not in labels:
            raise InputError("it has no forces. Put the reference's in atoms.arrays['forces'].")
    return labels["forces"].value


def _check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("the forces are not finite. Look for atoms that lie on one another.")
    return values


def _check_repeats(first: Tensor, second: Tensor) -> None:
    if (first - second).abs().max() > 1e-4 * (1 + first.abs().max()):
        raise InputError(
            "forces(atoms) gives other forces each time. Turn the model's dropout off."
        )
