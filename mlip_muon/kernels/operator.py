"""Build a kernel, and run it as one of torch's operators."""

import ctypes
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.compiler import load_library

Shape = Sequence[int]  # without the first axis
TYPES = {torch.float32: "float", torch.float64: "double"}


class Signature(NamedTuple):
    """A kernel maps tensors of the atoms, and of the rows of an index, to tensors of the atoms."""

    of_atoms: Sequence[Shape]
    of_rows: Sequence[Shape]  # their gradients are written, and the others' are summed
    outputs: Sequence[Shape]
    dtype: torch.dtype


_KERNELS: dict[str, tuple[Any, Signature]] = {}


def build(name: str, tables: str, signature: Signature, width: int) -> str:
    """Compile `name`.cpp with its tables, or find it in torch's cache, and return its key.

    `width` is the least number of channels, which longer vectors would not fill.
    """
    bits = {"AVX512": 512, "AVX2": 256}.get(torch.backends.cpu.get_cpu_capability(), 128)
    most = bits // 8 // signature.dtype.itemsize
    sizes = {
        "LANES": min(most, max(4, 2 ** (width.bit_length() - 1))),
        "INPUTS": len(signature.of_atoms) + len(signature.of_rows),
        "OUTPUTS": len(signature.outputs),
    }
    shared, own = (
        Path(__file__).with_name(f"{x}.cpp").read_text("utf-8") for x in ("operator", name)
    )
    source = f"using Real = {TYPES[signature.dtype]};\n{constants(sizes)}{shared}"
    source += own.replace("/* TABLES */", tables)
    key = hashlib.sha256(f"{source}{signature}".encode()).hexdigest()[:16]
    if key not in _KERNELS:
        function = load_library(source).kernel
        function.argtypes, function.restype = [ctypes.c_int64] + [ctypes.c_void_p] * 3, None
        _KERNELS[key] = function, signature
    return key


def constants(sizes: dict[str, int]) -> str:
    return "".join(f"static constexpr int {name} = {size};\n" for name, size in sizes.items())


def array(kind: str, name: str, rows: Sequence[Sequence[float]]) -> str:
    values = ", ".join("{" + ", ".join(map(repr, row)) + "}" for row in rows)
    return f"static constexpr {kind} {name}[] = {{{values}}};\n"


def call(key: str, index: Tensor, inputs: Sequence[Tensor], flag: bool = False) -> list[Tensor]:
    """`index` is [rows, columns], and names atoms. `flag` is the kernel's own."""
    # Here, so that autograd keeps the copies, and no derivative makes them again.
    tensors = [x.contiguous() for x in inputs]
    return torch.ops.mlip_muon.kernel(key, 0, flag, index.long().contiguous(), tensors)


def _results(key: str, order: int, flag: bool, index: Tensor, given: list[Tensor]) -> list[Tensor]:
    """The inputs' gradients from order 1 on, and then the outputs, but for order 1."""
    signature, like = _KERNELS[key][1], given[0]
    count = len(signature.of_atoms)
    found = []
    if order:
        found += [x.new_zeros(x.shape) for x in given[:count]]
        found += [x.new_empty(x.shape) for x in given[count : count + len(signature.of_rows)]]
    if order != 1:
        found += [like.new_zeros(like.shape[0], *shape) for shape in signature.outputs]
    return found


def _check(signature: Signature, index: Tensor, inputs: list[Tensor]) -> None:
    """C++ would read past the end of a tensor that does not fit."""
    if any(x.dtype != signature.dtype for x in inputs):
        raise TypeError(f"The kernel was built for {signature.dtype}. Fuse the model again.")
    atoms, rows = len(inputs[0]), len(index)
    shapes = [(atoms, *x) for x in signature.of_atoms] + [(rows, *x) for x in signature.of_rows]
    if (found := [x.shape for x in inputs]) != shapes:
        raise ValueError(f"The kernel takes tensors of the shapes {shapes}, and was given {found}.")
    if index.numel() and not 0 <= index.min().item() <= index.max().item() < atoms:
        raise IndexError(f"An index names an atom outside the {atoms} that there are.")


def _run(key: str, order: int, flag: bool, index: Tensor, given: list[Tensor]) -> list[Tensor]:
    """`given` is the inputs; from order 1 on the outputs' gradients; then the inputs' slopes."""
    function, signature = _KERNELS[key]
    given, index = [x.contiguous() for x in given], index.contiguous()
    if order == 0:
        _check(signature, index, given)
    found = _results(key, order, flag, index, given)
    inputs, outputs = len(signature.of_atoms) + len(signature.of_rows), len(signature.outputs)
    # Null for what this order does not touch.
    pointers = (ctypes.c_void_p * (3 * inputs + 2 * outputs))(*(x.data_ptr() for x in given))
    for k, x in enumerate(found, (2 if order else 3) * inputs + outputs):
        pointers[k] = x.data_ptr()
    sizes = (ctypes.c_int64 * 5)(torch.get_num_threads(), len(given[0]), *index.shape, flag)
    function(order, sizes, index.data_ptr(), pointers)
    return found


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *ctx.arguments, index, given = inputs
    ctx.save_for_backward(index, *given)


def _derivative(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """It is the next order."""
    (key, order, flag), (index, *given) = ctx.arguments, ctx.saved_tensors
    if order == 2:
        raise NotImplementedError(
            "mlip-muon's kernels have no third derivative. Use the model without them."
        )
    found = torch.ops.mlip_muon.kernel(key, order + 1, flag, index, [*given, *grads])
    return None, None, None, None, found


_NAME = "mlip_muon::kernel"
torch.library.define(
    _NAME, "(str key, int order, bool flag, Tensor index, Tensor[] given) -> Tensor[]"
)
torch.library.impl(_NAME, "cpu", _run)
torch.library.register_fake(_NAME, _results)
torch.library.register_autograd(_NAME, _derivative, setup_context=_keep)
