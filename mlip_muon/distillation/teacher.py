"""Any teacher as one kind of calculator, on the zero of energy of the user's data."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, Calculator, all_changes
from ase.data import chemical_symbols

from mlip_muon.acceleration import accelerated
from mlip_muon.check.evaluation import evaluate
from mlip_muon.distillation.packages import PACKAGES, Model, load_model
from mlip_muon.errors import InputError, located
from mlip_muon.potential.device import choose_device
from mlip_muon.sensitivity.known_elements import known_elements
from mlip_muon.tensor_file import has_key, read_tensors, write_tensors

FORMAT, KEY = 1, "mlip_muon_teacher"


class Teacher(Calculator):
    """Another calculator, accelerated where it can be, and with an offset for each element."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Model, source: str | None = None) -> None:
        super().__init__()
        self.model, self.source = model, source  # which its package loads
        self.address = source  # which `load_teacher` takes, to give this one again
        self.offsets = np.zeros(len(chemical_symbols))  # in eV, by atomic number
        self.is_accelerated = True
        self._dtype = torch.get_default_dtype()

    @contextmanager
    def running(self) -> Iterator[None]:
        """NequIP and MACE need the default dtype that they set as they load."""
        network = self.model.network if self.is_accelerated else None
        with _keeping_dtype(), nullcontext() if network is None else accelerated(network):
            torch.set_default_dtype(self._dtype)
            yield

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results, frame = {}, boxed(self.atoms)
        with self.running(), located("the teacher"):
            energy, forces, stress = evaluate(frame, self.model.calculator)
        energy += self.offsets[frame.numbers].sum()
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.astype(float)}
        self.results |= {"stress": stress.astype(float)} if frame.pbc.any() else {}

    def reset(self) -> None:
        super().reset()
        if hasattr(self, "model"):
            self.model.calculator.results.clear()

    def check_elements(self, numbers: np.ndarray) -> None:
        known = None if self.model.network is None else known_elements(self.model.network)
        if known and (lacking := sorted(set(numbers.tolist()) - set(known))):
            raise InputError(
                f"the teacher does not know {', '.join(chemical_symbols[z] for z in lacking)}. "
                "Choose one that was trained on every element of the structures."
            )

    def save(self, path: Path) -> None:
        """Its weights and offsets, and the name of the model that takes them."""
        network = self.model.network
        weights = {} if network is None else dict(network.named_parameters())
        tensors: dict[str, torch.Tensor] = {f"weights.{name}": x for name, x in weights.items()}
        tensors["offsets"] = torch.from_numpy(self.offsets)
        write_tensors(path, KEY, {"format": FORMAT, "source": self.source}, tensors)

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        with read_tensors(path, KEY, FORMAT, "a fine-tuned teacher") as (_, tensors):
            self.offsets = tensors["offsets"].numpy()
            if self.model.network is not None:
                for name, weight in self.model.network.named_parameters():
                    weight.copy_(tensors[f"weights.{name}"])
        self.reset()


@contextmanager
def _keeping_dtype() -> Iterator[None]:
    before = torch.get_default_dtype()
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def boxed(atoms: Atoms) -> Atoms:
    """A copy with vacuum in the directions that are not periodic: CHGNet takes none for open."""
    frame = atoms.copy()
    if not frame.pbc.all():
        frame.cell = frame.cell.array * frame.pbc[:, None]
        frame.center(vacuum=10, axis=np.flatnonzero(~frame.pbc).tolist())
    return frame


def load_teacher(teacher: str | PathLike[str] | BaseCalculator, device: str = "auto") -> Teacher:
    """An ASE calculator of `PACKAGE:NAME`, `PACKAGE:FILE`, or one of our .safetensors files.

    The other packages' files hold code: load them from a source that you trust.
    """
    if isinstance(teacher, Teacher):
        return teacher
    if not isinstance(teacher, str | PathLike):
        return Teacher(Model(teacher))
    package, _, name = (text := str(teacher)).partition(":")
    if (package := package.lower()) not in PACKAGES or not name:
        if Path(text).suffix != ".safetensors":
            raise InputError(
                f"the teacher is {text!r}. Give PACKAGE:NAME or PACKAGE:FILE, such as "
                f"sevennet:7net-0, where the package is one of {', '.join(PACKAGES)}."
            )
        package, name = "mlip-muon", text
    path = Path(name).expanduser()
    if package == "mlip-muon" and has_key(path, KEY):
        return _fine_tuned(path, device)
    name = str(path.absolute()) if path.is_file() else name
    with _keeping_dtype():
        return Teacher(load_model(package, name, choose_device(device)), f"{package}:{name}")


def _fine_tuned(path: Path, device: str) -> Teacher:
    with read_tensors(path, KEY, FORMAT, "a fine-tuned teacher") as (header, _):
        source = header["source"]
    if source is None:
        raise InputError(f"{path} has only offsets for an ASE calculator. Give that calculator.")
    with located(str(path)):
        teacher = load_teacher(source, device)
    teacher.restore(path)
    teacher.address = str(path.absolute())
    return teacher
