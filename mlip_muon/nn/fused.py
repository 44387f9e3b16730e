"""The convolution as one generated CPU kernel, which autograd can differentiate twice."""

import ctypes
import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.compiler import load_library

MOST_THREADS = 8  # each needs its own copy of the result


class _Kernel(NamedTuple):
    function: Any
    size_out: int
    dtype: torch.dtype


_KERNELS: dict[str, _Kernel] = {}


def build(
    paths: list[tuple[int, int, int]],
    tables: list[Tensor],
    width: int,
    l_edge: int,
    dtype: torch.dtype,
) -> str:
    """Compile the kernel of these paths, or find it in torch's cache, and return its key."""
    lines, start = [], 0
    for l3 in sorted({path[2] for path in paths}):
        alike = [k for k, path in enumerate(paths) if path[2] == l3]
        for place, k in enumerate(alike):
            l1, l2, _ = paths[k]
            lines.append(f"PATH({k})")
            for m3, table in enumerate(tables[k].unbind(2)):
                at = start + (m3 * len(alike) + place) * width
                terms = " ".join(
                    f"TERM({l1**2 + m1}, {l2**2 + m2}, {table[m1, m2].item()!r})"
                    for m1, m2 in (table.abs() > 1e-12).nonzero().tolist()
                )
                lines.append(f"ROW({at}) {terms} END_ROW({at})")
            lines.append("END_PATH")
        start += (2 * l3 + 1) * len(alike) * width
    sizes = {
        "WIDTH": width,
        "LANES": math.gcd(width, 32 // dtype.itemsize),
        "IN": (max(path[0] for path in paths) + 1) ** 2,
        "HARMONICS": (l_edge + 1) ** 2,
        "COUNT": len(paths),
        "OUT": start,
    }
    source = f"using Real = {'double' if dtype == torch.float64 else 'float'};\n"
    source += "".join(f"constexpr int {name} = {size};\n" for name, size in sizes.items())
    template = Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    source += template.replace("/* PATHS */", "\n".join(lines))
    key = hashlib.sha256(source.encode()).hexdigest()[:16]
    if key not in _KERNELS:
        function = load_library(source).convolve
        function.argtypes, function.restype = [ctypes.c_int64] * 4 + [ctypes.c_void_p], None
        _KERNELS[key] = _Kernel(function, start, dtype)
    return key


def _order(inputs: list[Tensor]) -> int:
    """The inputs are (x, y, w), then the gradient g of the result, then (tx, ty, tw)."""
    return {3: 0, 4: 1, 7: 2}[len(inputs)]


def _run(key: str, pairs: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    kernel, order = _KERNELS[key], _order(inputs)
    if pairs.dtype != torch.int64 or any(t.dtype != kernel.dtype for t in inputs):
        raise TypeError(f"The kernel was built for {kernel.dtype}. Fuse the model again.")
    x, y, w, *_ = inputs = [t.contiguous() for t in inputs]
    pairs, threads = pairs.contiguous(), min(torch.get_num_threads(), MOST_THREADS)
    out = x.new_zeros(threads, len(x), kernel.size_out) if order != 1 else None
    grads = (
        [x.new_zeros(threads, *x.shape), torch.empty_like(y), torch.empty_like(w)] if order else []
    )
    tensors = [pairs, *inputs, *[None] * (7 - len(inputs)), out, *grads]
    pointers = (ctypes.c_void_p * 12)(*(t if t is None else t.data_ptr() for t in tensors))
    kernel.function(order, threads, len(x), len(pairs), pointers)
    return [*([] if out is None else [out.sum(0)]), *(g.sum(0) for g in grads[:1]), *grads[1:]]


def _shapes(key: str, pairs: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    x, order = inputs[0], _order(inputs)
    out = [x.new_empty(x.shape[0], _KERNELS[key].size_out)] if order != 1 else []
    return out + [t.new_empty(t.shape) for t in inputs[:3] if order]


torch.library.define("mlip_muon::convolve", "(str key, Tensor pairs, Tensor[] inputs) -> Tensor[]")
torch.library.impl("mlip_muon::convolve", "cpu", _run)
torch.library.register_fake("mlip_muon::convolve", _shapes)


class _Convolve(torch.autograd.Function):
    """Order 0 or 1 of the kernel. The derivative of each is the next."""

    @staticmethod
    def forward(ctx: Any, key: str, pairs: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.key = key
        ctx.save_for_backward(pairs, *inputs)
        return tuple(torch.ops.mlip_muon.convolve(key, pairs, list(inputs)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs, *inputs = ctx.saved_tensors
        if len(inputs) > 4:
            raise NotImplementedError("The fused convolution has no third derivative.")
        results = _Convolve.apply(ctx.key, pairs, *inputs, *grads)
        return None, None, *results[-3:], *results[:-3]


def convolve(
    key: str, pairs: Tensor, features: Tensor, harmonics: Tensor, weights: Tensor
) -> Tensor:
    """Features [atoms, (l + 1)², width] -> [atoms, each degree's (2l + 1) × channels]."""
    return _Convolve.apply(key, pairs, features, harmonics, weights)[0]
