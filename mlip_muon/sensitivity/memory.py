"""What a trained model knows, so that fine-tuning can keep it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols
from ase.io import jsonio
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlip_muon.errors import InputError
from mlip_muon.optim import _torch
from mlip_muon.optim.stepping.keeping import WHOLE_WEIGHTS
from mlip_muon.optim.stepping.projection import FORMAT, check_shapes, packed, unpacked
from mlip_muon.optim.structure.parameters import named_parameters
from mlip_muon.optim.structure.routing import route
from mlip_muon.sensitivity.known_elements import check_known, chosen_elements
from mlip_muon.sensitivity.kronecker import Factors
from mlip_muon.sensitivity.probes import Forces, checked_forces, probe
from mlip_muon.sensitivity.structures import made_up

PROBES = 32  # at least; and one for each structure that the user gives
HELD_OUT = 8  # structures, for `drift`
MOST_STRUCTURES = 256  # of the user's; more would cost time, and change little


class Memory:
    """The result of `remember`. Give it to `Auto` as `keep`.

    Attributes:
        parameters: The model's, by name.
        state: Texts, numbers and tensors. An optimizer's loaded state brings its own.
    """

    def __init__(self, model: nn.Module, forces: Forces, state: dict[str, Any]) -> None:
        self.parameters, self.state = named_parameters(model), state
        self._model, self._forces = model, forces

    def drift(self) -> float:
        """The mean absolute change of a force component since `remember`, in eV/Å.

        It is measured on remembered structures that had no part in choosing the steps.
        """
        with _undisturbed(self._model):
            now = _predicted(self._forces, jsonio.decode(self.state["structures"]))
        return (now - self.state["forces"].cpu()).abs().mean().item()

    def save(self, path: str | PathLike[str]) -> None:
        """As one safetensors file, for `Memory.load`."""
        from mlip_muon.tensor_file import write_tensors  # a trainer may lack safetensors

        tensors = {key: x for key, x in self.state.items() if isinstance(x, Tensor)}
        header = {key: x for key, x in self.state.items() if key not in tensors}
        write_tensors(path, "mlip_muon", header, tensors)

    @classmethod
    def load(cls, path: str | PathLike[str], model: nn.Module, forces: Forces) -> "Memory":
        """For the model that was remembered, tuned since or not. The file holds no code."""
        from mlip_muon.tensor_file import read_tensors

        if not Path(path).is_file():
            raise InputError(f"{path} is not a file. Give the path that keep.save wrote.")
        with read_tensors(path, "mlip_muon", FORMAT, "from keep.save") as (header, tensors):
            state = {key: x for key, x in header.items() if key != "sha256"} | tensors
            remembered = unpacked(state)
        memory = cls(model, forces, state)
        check_shapes(remembered, memory.parameters, str(path))
        return memory


def remember(
    model: nn.Module,
    forces: Forces,
    structures: Iterable[Atoms] | None = None,
    elements: Iterable[int | str] | None = None,
) -> Memory:
    """Measure which changes of the weights would change the model's forces. It needs no labels.

    Args:
        model: The trained model, which stays as it is. If it is inside `DistributedDataParallel`,
            every process must call this, and all get the first one's result.
        forces: Gives the model's forces on a structure, [atoms, 3] in eV/Å, with their graph.
        structures: Those whose forces should stay; at least two. Without them it makes its own.
        elements: Symbols or atomic numbers for those. By default all that the model knows.
    """
    entries = {p: x for p, x in route(model).whole.items() if p.is_floating_point() and p.numel()}
    weights = list(entries)
    if any(map(_torch.is_sharded, weights)):
        raise InputError(WHOLE_WEIGHTS)
    if not any(p.requires_grad and x.blocks for p, x in entries.items()):
        raise InputError("the model has no trainable matrix. Thaw those that you will fine-tune.")
    held, probed = _chosen(model, structures, elements)
    factors = Factors(weights, list(entries.values()))
    generator = torch.Generator().manual_seed(0)
    with _undisturbed(model, thawed=weights):
        is_felt = [factors.add(probe(_answer(forces, x), weights, generator)) for x in probed]
    if not any(is_felt):
        raise InputError(
            "no trainable matrix changes the forces on these structures. Give structures whose "
            "atoms have neighbours, and let forces(atoms) call the part that you will fine-tune."
        )
    with _undisturbed(model):
        state = {"format": FORMAT, "structures": _as_text(held), "forces": _predicted(forces, held)}
    states = [state | packed(factors.directions())]
    if isinstance(model, DistributedDataParallel):  # a GPU's sums differ in their last bits
        torch.distributed.broadcast_object_list(states, group=model.process_group, group_src=0)
    return Memory(model, forces, states[0])


def _chosen(
    model: nn.Module, structures: Iterable[Atoms] | None, elements: Iterable[int | str] | None
) -> tuple[list[Atoms], list[Atoms]]:
    """The structures for `drift`, and those for the probes."""
    rng = np.random.default_rng(0)
    if structures is None:
        numbers = chosen_elements(model, elements)
        held, probed = (list(islice(made_up(numbers, rng), n)) for n in (HELD_OUT, PROBES))
        return held, probed
    if elements is not None:
        raise InputError(
            "elements is for the structures that remember makes. Give only one of them."
        )
    given = [structures] if isinstance(structures, Atoms | str | Path) else list(structures)
    if len(given) < 2 or not all(isinstance(x, Atoms) and len(x) for x in given):
        raise InputError(
            "structures must be two or more ase.Atoms, none of them empty, since some are held "
            'out for drift(). Read a file with ase.io.read(path, ":").'
        )
    check_known(model, {int(z) for x in given for z in x.numbers})
    given = [given[k].copy() for k in rng.permutation(len(given))[:MOST_STRUCTURES]]
    count = min(HELD_OUT, -(-len(given) // 5))
    return given[:count], list(islice(cycle(given[count:]), max(PROBES, len(given) - count)))


def _answer(forces: Forces, atoms: Atoms, needs_graph: bool = True) -> Tensor:
    formula = atoms.get_chemical_formula()
    try:
        found = checked_forces(forces, atoms.copy(), needs_graph)
    except InputError:
        raise
    except (LookupError, ValueError, RuntimeError, AssertionError) as error:
        kinds = ", ".join(chemical_symbols[z] for z in np.unique(atoms.numbers))
        raise InputError(
            f"forces(atoms) failed on {formula} ({type(error).__name__}: {error}). If the model "
            f"lacks one of the elements {kinds}, leave it out of elements= or structures=."
        ) from error
    if needs_graph and not found.isfinite().all():
        raise InputError(
            f"the forces on {formula} are not finite. If the model lacks one of these elements, "
            "leave it out; or give structures= that the model can handle."
        )
    return found


def _predicted(forces: Forces, structures: Sequence[Atoms]) -> Tensor:
    """[atoms of all, 3] in eV/Å."""
    return torch.cat([_answer(forces, x, False).detach().cpu().double() for x in structures])


def _as_text(structures: list[Atoms]) -> str:
    try:
        return jsonio.encode(structures)
    except TypeError as error:
        raise InputError(f"a structure cannot be stored ({error}). Clear its info.") from None


@contextmanager
def _undisturbed(model: nn.Module, thawed: Sequence[Tensor] = ()) -> Iterator[None]:
    """Leave the random numbers and any running statistics as they were.

    Frozen weights are probed too, since they may be thawed later.
    """
    frozen = [p for p in thawed if not p.requires_grad]
    buffers = [(x, x.clone()) for x in model.buffers()]
    devices = {p.device for p in model.parameters() if p.is_cuda}
    with torch.inference_mode(False), torch.random.fork_rng(devices):
        torch.random.default_generator.manual_seed(0)  # dropout must not count as drift
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(0)
        try:
            for p in frozen:
                p.requires_grad_(True)
            yield
        finally:
            for p in frozen:
                p.requires_grad_(False)
            for x, value in buffers:
                if not x.equal(value):
                    x.copy_(value)
