"""A trained potential as an ASE calculator."""

import copy
import logging
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from torch import Tensor

from mlip_muon.compiler import repays_on, require_compiler
from mlip_muon.data.dataset import check_elements
from mlip_muon.data.graph import Graph
from mlip_muon.data.neighbours import stress_volume
from mlip_muon.data.skin import SkinList
from mlip_muon.errors import InputError, check_choice, check_range
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.bars import bars_path, load_bars
from mlip_muon.potential.compile import Compiled, tensors_of, with_spare_frame
from mlip_muon.potential.device import choose_device
from mlip_muon.potential.export import SUFFIXES, Exported, load_exported
from mlip_muon.potential.lone_atoms import check_lone_atoms, lone_atoms_remark
from mlip_muon.potential.storage import restored
from mlip_muon.sensitivity.error_bars import ErrorBars

__all__ = ["PotentialCalculator", "TooUncertain"]

COMPILE_AFTER = 20_000  # calculations, whose fixed costs add up to about the time of compiling

logger = logging.getLogger("mlip_muon")


class TooUncertain(RuntimeError):
    """A structure's error bars have passed the calculator's limit."""

    atoms: Atoms  # a copy of that structure


class PotentialCalculator(Calculator):
    """Energy, per-atom energies, forces and stress, in eV and Å.

    Args:
        model: A `Potential`, or the path of a `.safetensors`, `.pt` or `.pt2` file. The last two
            hold code: load them from a source that you trust.
        device: "cpu", "cuda", "cuda:N" or "auto". By default the CPU, or an exported file's own.
        dtype: "float32" or "float64". By default the model's own.
        compile: Compile the model at the first call. It needs a C++ compiler. By default, a CPU
            compiles once the run has been long enough to repay that.
        skin: The neighbour list's margin, in Å.
        error_bars: Their file. By default, the one that `train` put beside the model's.
        error_limit: Raise `TooUncertain` once an atom's error bar passes this, in eV/Å. "auto" is
            three times the greatest bar on the validation frames.
        check_every: How many calculations share one check of that limit, which costs 13.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    @torch.inference_mode(False)  # forces need autograd
    def __init__(
        self,
        model: Potential | str | PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        compile: bool | None = None,
        skin: float = 0.5,
        error_bars: str | PathLike[str] | None = None,
        error_limit: float | Literal["auto"] | None = None,
        check_every: int = 50,
    ) -> None:
        super().__init__()
        check_range("skin", skin, 0, 10)
        check_range("check_every", check_every, 1, 1e12)
        if isinstance(error_limit, str | bool):
            if str(error_limit).lower() != "auto":
                raise InputError(
                    f'error_limit is {error_limit!r}. Give "auto", or eV/Å as a number.'
                )
        elif error_limit is not None:
            check_range("error_limit", error_limit, 0, 1e6)
        needs_bars = error_bars is not None or error_limit is not None
        if error_bars is None and not isinstance(model, Potential):
            error_bars = bars_path(model)
        if dtype is not None:
            dtype = check_choice("dtype", str(dtype).removeprefix("torch."), ("float32", "float64"))
        self._function: Exported
        self._arguments: dict[str, Any]
        self._arguments = {"device": device, "dtype": dtype, "compile": compile, "skin": skin}
        self._arguments |= {"error_limit": error_limit, "check_every": check_every}
        self._arguments["error_bars"] = error_bars and Path(error_bars).absolute()
        if not isinstance(model, Potential) and Path(model).suffix in SUFFIXES:
            self._function, header = load_exported(model := Path(model).absolute())
            cutoff, self.elements = header["cutoff"], header["elements"]
            isolated = header.get("isolated", [])
            self.device, self.dtype = (
                choose_device(header["device"]),
                getattr(torch, header["dtype"]),
            )
            asked = self.device if device in (None, "auto") else choose_device(str(device))
            moved = asked not in (self.device, torch.device(self.device.type))
            if compile or moved or dtype not in (None, header["dtype"]):
                raise InputError(
                    f"{model} is fixed to {header['dtype']} on {header['device']}. To change the "
                    "dtype or device, or to compile, load the model.safetensors."
                )
        else:
            model = copy.deepcopy(model) if isinstance(model, Potential) else load_potential(model)
            cutoff, self.elements = model.config.cutoff, model.elements
            isolated = model.card.get("isolated", [])
            self.device = choose_device(str(device or "cpu"))
            self.dtype = getattr(torch, dtype) if dtype else model.dtype
            model.to(self.device, self.dtype).eval().requires_grad_(False).fuse()
            self._function = _as_function(model, bool(compile))
        self._arguments["model"], self.neighbours = model, SkinList(cutoff, skin)
        self._guessed = sorted(set(self.elements) - set(isolated))  # as isolated atoms
        self._calculations, self._has_warned = 0, False
        self._bars: ErrorBars | None = None
        if needs_bars:
            self._loaded_bars()
        self.error_limit = (
            self._loaded_bars().limit if isinstance(error_limit, str) else error_limit
        )

    @property
    def model(self) -> Potential | None:
        """Its own copy. An exported file has none."""
        model = self._arguments["model"]
        return model if isinstance(model, Potential) else None

    def _compile_if_long(self) -> None:
        is_due = self._calculations == COMPILE_AFTER and self._arguments["compile"] is None
        if is_due and self.model is not None and repays_on(self.device):
            logger.info("Compiling the potential, since this run is long.")
            self._function = _as_function(self.model, True)

    def _loaded_bars(self) -> ErrorBars:
        if self._bars is None:
            model, path = self.model, self._arguments["error_bars"]
            if model is None:
                raise InputError("an exported model has no error bars. Load the model.safetensors.")
            if path is None:
                raise InputError("the model has no error bars. Give their file as error_bars.")
            self._bars = load_bars(path, model)
        return self._bars

    @torch.inference_mode(False)
    def get_error_bars(self, atoms: Atoms, confidence: float | None = None) -> np.ndarray:
        """[atoms] in eV/Å: each force's expected error, or a bound of this `confidence`, as 0.9."""
        bars = self._loaded_bars()
        return (1.0 if confidence is None else bars.factor(confidence)) * bars(atoms)

    def set(self, **changes: Any) -> dict[str, Any]:
        if changes:
            raise InputError(f"{min(changes)} cannot be set. Make a new PotentialCalculator.")
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code does not pickle, so a copy is made anew. An exported file must remain."""
        arguments = dict(self._arguments)
        if isinstance(model := arguments["model"], Potential):
            arguments["model"] = model.config, model.elements, model.state_dict(), model.card
        state = {"arguments": arguments, "bars": arguments.pop("error_bars")}
        if self._bars is not None:
            arguments["error_bars"] = state["bars"]
        return {**state, "atoms": self.atoms, "results": self.results}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state["arguments"])
        if isinstance(arguments["model"], tuple):
            arguments["model"] = restored(*arguments["model"])
        PotentialCalculator.__init__(self, **arguments)
        self._arguments["error_bars"] = state.get("bars")  # read when they are first asked for
        self.atoms, self.results = state["atoms"], state["results"]

    @torch.inference_mode(False)
    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # so that a failure does not leave those of the last structure
        atoms = self.atoms
        if atoms is None or len(atoms) == 0:
            raise InputError("there are no atoms to calculate.")
        check_elements(atoms.numbers, self.elements)
        pairs, vectors = self.neighbours(atoms)
        self._check_lone_atoms(atoms.numbers, pairs)
        volume = stress_volume(atoms)
        inputs = (
            torch.tensor(atoms.numbers, dtype=torch.int64),
            torch.from_numpy(pairs),
            torch.from_numpy(vectors).to(self.dtype),
            torch.tensor([volume], dtype=torch.float64),
        )
        self._compile_if_long()
        outputs = self._function(*(x.to(self.device) for x in inputs))
        energy, forces, stress, energies = (x.double().cpu().numpy() for x in outputs)
        if not np.isfinite(forces).all():
            raise InputError("the forces are not finite. Look for atoms that lie on one another.")
        self._check_limit(atoms)
        self.results = {"energy": float(energy), "free_energy": float(energy)}
        self.results |= {"energies": energies, "forces": forces}
        if np.isfinite(volume):
            self.results["stress"] = stress

    def _check_lone_atoms(self, numbers: np.ndarray, pairs: np.ndarray) -> None:
        """Beside others, one has the right force, and must not end a run by evaporating."""
        if not len(pairs):
            check_lone_atoms(numbers, self._guessed)
        elif self._guessed and not self._has_warned:
            lone = numbers[np.bincount(pairs.ravel(), minlength=len(numbers)) == 0]
            if remark := lone_atoms_remark(lone, self._guessed):
                self._has_warned = True
                warnings.warn(remark, stacklevel=2)

    def _check_limit(self, atoms: Atoms) -> None:
        """A failed check is not counted, so the next structure is checked too."""
        limit = self.error_limit
        if limit is not None and self._calculations % self._arguments["check_every"] == 0:
            bars = self.get_error_bars(atoms)
            if bars[worst := int(bars.argmax())] > limit:
                error = TooUncertain(
                    f"the force on atom {worst} ({atoms.symbols[worst]}) has an error bar of "
                    f"{bars[worst]:.3g} eV/Å, past the limit of {limit:.3g}, after "
                    f"{self._calculations} calculations. Label frames like this one and fine-tune, "
                    "or raise error_limit."
                )
                error.atoms = atoms.copy()
                raise error
        self._calculations += 1


def _as_function(model: Potential, compile: bool) -> Exported:
    """The model under the signature of an exported one."""
    tensors = tensors_of(model)
    compiled = Compiled(
        lambda fixed, sized: torch.func.functional_call(model, fixed, (Graph(*sized),))
    )
    if compile:
        require_compiler(model.shifts.device)

    def function(
        numbers: Tensor, pairs: Tensor, vectors: Tensor, volume: Tensor
    ) -> Sequence[Tensor]:
        graph = Graph(numbers, torch.zeros_like(numbers), pairs, vectors, volume)
        energy, forces, stress, energies = (
            compiled(tensors, with_spare_frame(graph)) if compile else model(graph)
        )
        return energy[0], forces[: len(numbers)], stress[0], energies[: len(numbers)]

    return function
