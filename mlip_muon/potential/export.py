"""Potentials as files that run without this package."""

import json
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mlip_muon.compiler import require_compiler
from mlip_muon.data.graph import Graph
from mlip_muon.errors import InputError, check_format
from mlip_muon.files import replacing
from mlip_muon.potential.compile import FAR, tensors_of, trace
from mlip_muon.potential.model import Potential

FORMAT = 1
SUFFIXES = (".pt", ".pt2")
HEADER = "mlip_muon.json"

# numbers [atoms], pairs [pairs, 2], vectors [pairs, 3], volume [1]
#   -> energy [], forces [atoms, 3], stress [6], energies [atoms]
Exported = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


def one_frame(
    model: Potential, tensors: dict[str, Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The exported signature. Spare atoms and pairs keep every size above 1 inside."""
    numbers, pairs, vectors, volume = inputs
    atoms = numbers.shape[0]
    graph = Graph(
        torch.cat([numbers, tensors["numbers"][:1].expand(2)]),
        torch.cat([torch.zeros_like(numbers), numbers.new_ones(2)]),
        torch.cat([pairs, pairs.new_zeros(2, 2)]),
        torch.cat([vectors, vectors.new_full([2, 3], FAR)]),
        volume.expand(2),
    )
    energy, forces, stress, energies = functional_call(model, tensors, (graph,))
    return [energy[0], forces[:atoms], stress[0], energies[:atoms]]


class _Standalone(nn.Module):
    """The traced operations, with the weights inside."""

    def __init__(self, model: Potential, example: Sequence[Tensor]) -> None:
        super().__init__()
        tensors = {name: x.detach() for name, x in tensors_of(model).items()}

        def function(fixed: dict[str, Tensor], sized: Sequence[Tensor]) -> list[Tensor]:
            volume = fixed.pop("volume")
            return one_frame(model, fixed, [*sized, volume])

        self.operations = trace(function, tensors | {"volume": example[3]}, example[:3])
        for k, tensor in enumerate(tensors.values()):
            self.register_buffer(f"tensor_{k}", tensor)

    def forward(self, numbers: Tensor, pairs: Tensor, vectors: Tensor, volume: Tensor) -> Any:
        return self.operations(*self.buffers(recurse=False), volume, numbers, pairs, vectors)


def _example(model: Potential, atoms: int, pairs: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(atoms)
    directions = nn.functional.normalize(torch.randn(pairs, 3, generator=generator), dim=1)
    lengths = model.config.cutoff * (0.5 + 0.5 * torch.rand(pairs, 1, generator=generator))
    inputs = (
        torch.tensor(model.elements)[torch.arange(atoms) % len(model.elements)],
        torch.randint(atoms, (pairs, 2), generator=generator),
        (directions * lengths).to(model.dtype),
        torch.tensor([20.0 * atoms], dtype=torch.float64),
    )
    return tuple(x.to(model.shifts.device) for x in inputs)


def export(model: Potential, path: Path) -> None:
    """Write `.pt` or `.pt2`, once the written file agrees with `model` on several sizes."""
    if path.suffix not in SUFFIXES:
        raise InputError(f"{path} must end in .pt, for TorchScript, or .pt2, for AOTInductor.")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a directory. Create it first.")
    if path.suffix == ".pt2":
        require_compiler(model.shifts.device)
    header = {
        "format": FORMAT,
        "cutoff": model.config.cutoff,
        "elements": model.elements,
        "isolated": model.card.get("isolated", []),
        "units": {"energy": "eV", "length": "Angstrom"},
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.shifts.device),
    }
    example = _example(model.eval(), 101, 1009)
    module = _Standalone(model, example)
    with replacing(path) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # TorchScript's
        warnings.filterwarnings("ignore", "The TorchScript type system")
        if path.suffix == ".pt":
            _write_script(module, scratch, json.dumps(header))
        else:
            _write_package(module, example, scratch, json.dumps(header))
        _verify(load_exported(scratch)[0], model)


def _write_script(module: _Standalone, path: Path, header: str) -> None:
    """Fold the weights into the graph's own module, which TorchScript can then compile."""
    root = module.operations
    inputs = [node for node in root.graph.nodes if node.op == "placeholder"]
    *weights, volume, numbers, pairs, vectors = inputs
    vectors.append(volume)
    for node, name in (
        (numbers, "numbers"),
        (pairs, "pairs"),
        (vectors, "vectors"),
        (volume, "volume"),
    ):
        node.target = node.name = name
    for node, (name, tensor) in zip(weights, module.named_buffers(recurse=False), strict=True):
        root.register_buffer(name, tensor)
        node.op, node.target = "get_attr", name
    for node in root.graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)
        if node.target is torch.ops.aten._to_copy:  # TorchScript knows it only as `to`
            node.op, node.target, node.kwargs = "call_method", "to", {"dtype": node.kwargs["dtype"]}
    root.recompile()
    torch.jit.script(root).save(str(path), _extra_files={HEADER: header})


def _write_package(
    module: _Standalone, example: tuple[Tensor, ...], path: Path, header: str
) -> None:
    free = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, example, dynamic_shapes=(free, free, free, None))
    options = {"aot_inductor.metadata": {HEADER: header}}
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=options
    )


def _verify(exported: Exported, model: Potential) -> None:
    tolerance = 1e-4 if model.dtype == torch.float32 else 1e-9
    for atoms, pairs in (1, 0), (2, 1), (7, 7), (300, 2000):
        inputs = _example(model, atoms, pairs)
        expected = one_frame(model, tensors_of(model), inputs)
        shifts = (model.shifts * (inputs[0][:, None] == model.numbers)).sum(1)
        offsets: Any = (shifts.sum(), 0, 0, shifts)  # which would hide an error in the rest
        names = ("energy", "forces", "stress", "energies")
        for name, found, wanted, offset in zip(
            names, exported(*inputs), expected, offsets, strict=True
        ):
            error = (found - wanted).abs().max().item()
            if not error <= tolerance * (1 + (wanted - offset).abs().max().item()):
                raise InputError(
                    f"the exported {name} is off by {error:.3g} for {atoms} atoms, so nothing was "
                    "written. Try the other kind of file, or another version of torch."
                )


def load_exported(path: Path) -> tuple[Exported, dict[str, Any]]:
    """The function in an exported file, and its metadata. This runs code from the file."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is missing or damaged. Write it with `mlip-muon export`.")
    try:
        if path.suffix == ".pt":
            files: dict[str, Any] = {HEADER: ""}
            function = torch.jit.load(path, _extra_files=files)
        else:
            function = torch._inductor.aoti_load_package(str(path))
            files = function.get_metadata()
        header = json.loads(files[HEADER])
        index = torch.device(header["device"]).index
        if path.suffix == ".pt2" and index is not None and index != torch.cuda.current_device():
            function = torch._inductor.aoti_load_package(str(path), device_index=index)
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is not from `mlip-muon export` with this version of torch "
            f"({str(error)[:200]}). Export the model again."
        ) from None
    check_format(str(path), header["format"], FORMAT)
    return function, header
