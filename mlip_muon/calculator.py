"""A trained potential as an ASE calculator."""

import copy
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from torch import Tensor

from mlip_muon.compiler import require_compiler
from mlip_muon.data.dataset import check_elements
from mlip_muon.data.graph import Graph
from mlip_muon.data.neighbours import stress_volume
from mlip_muon.data.skin import SkinList
from mlip_muon.errors import InputError, check_choice, check_range
from mlip_muon.potential import Potential, load_potential
from mlip_muon.potential.compile import Compiled, tensors_of, with_spare_frame
from mlip_muon.potential.device import choose_device
from mlip_muon.potential.export import SUFFIXES, Exported, load_exported
from mlip_muon.potential.storage import restored

__all__ = ["PotentialCalculator"]


class PotentialCalculator(Calculator):
    """Energy, per-atom energies, forces and stress, in eV and Å.

    Args:
        model: A `Potential`, or the path of a `.safetensors`, `.pt` or `.pt2` file. The last two
            hold code: load them from a source that you trust.
        device: "cpu", "cuda", "cuda:N" or "auto". By default the CPU, or an exported file's own.
        dtype: "float32" or "float64". By default the model's own.
        compile: Compile the model at the first call. It needs a C++ compiler.
        skin: The neighbour list's margin, in Å.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    @torch.inference_mode(False)  # forces need autograd
    def __init__(
        self,
        model: Potential | str | PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        compile: bool = False,
        skin: float = 0.5,
    ) -> None:
        super().__init__()
        check_range("skin", skin, 0, 10)
        if dtype is not None:
            dtype = check_choice("dtype", str(dtype).removeprefix("torch."), ("float32", "float64"))
        self._function: Exported
        self._arguments: dict[str, Any]
        self._arguments = {"device": device, "dtype": dtype, "compile": compile, "skin": skin}
        if not isinstance(model, Potential) and Path(model).suffix in SUFFIXES:
            self._function, header = load_exported(model := Path(model).absolute())
            cutoff, self.elements = header["cutoff"], header["elements"]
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
            self.device = choose_device(str(device or "cpu"))
            self.dtype = getattr(torch, dtype) if dtype else model.dtype
            model.to(self.device, self.dtype).eval().requires_grad_(False)
            self._function = _as_function(model, compile)
        self._arguments["model"], self.neighbours = model, SkinList(cutoff, skin)

    def set(self, **changes: Any) -> dict[str, Any]:
        if changes:
            raise InputError(f"{min(changes)} cannot be set. Make a new PotentialCalculator.")
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code does not pickle, so a copy is made anew. An exported file must remain."""
        arguments = dict(self._arguments)
        if isinstance(model := arguments["model"], Potential):
            arguments["model"] = model.config, model.elements, model.state_dict()
        return {"arguments": arguments, "atoms": self.atoms, "results": self.results}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = dict(state["arguments"])
        if isinstance(arguments["model"], tuple):
            arguments["model"] = restored(*arguments["model"])
        PotentialCalculator.__init__(self, **arguments)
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
        volume = stress_volume(atoms)
        inputs = (
            torch.tensor(atoms.numbers, dtype=torch.int64),
            torch.from_numpy(pairs),
            torch.from_numpy(vectors).to(self.dtype),
            torch.tensor([volume], dtype=torch.float64),
        )
        outputs = self._function(*(x.to(self.device) for x in inputs))
        energy, forces, stress, energies = (x.double().cpu().numpy() for x in outputs)
        if not np.isfinite(forces).all():
            raise InputError("the forces are not finite. Look for atoms that lie on one another.")
        self.results = {"energy": float(energy), "free_energy": float(energy)}
        self.results |= {"energies": energies, "forces": forces}
        if np.isfinite(volume):
            self.results["stress"] = stress


def _as_function(model: Potential, compile: bool) -> Exported:
    """The model under the signature of an exported one."""
    tensors = tensors_of(model)
    compiled = Compiled(
        lambda fixed, sized: torch.func.functional_call(model, fixed, (Graph(*sized),))
    )
    if compile:
        require_compiler(model.shifts.device)
        if model.shifts.is_cpu:
            model.fuse()

    def function(
        numbers: Tensor, pairs: Tensor, vectors: Tensor, volume: Tensor
    ) -> Sequence[Tensor]:
        graph = Graph(numbers, torch.zeros_like(numbers), pairs, vectors, volume)
        energy, forces, stress, energies = (
            compiled(tensors, with_spare_frame(graph)) if compile else model(graph)
        )
        return energy[0], forces[: len(numbers)], stress[0], energies[: len(numbers)]

    return function
