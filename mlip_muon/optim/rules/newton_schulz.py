"""Orthogonalize batches of matrices with Newton–Schulz iterations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.rules.options import Options, Range, are, is_number, one_of, option, plain

Quintic = tuple[float, float, float]  # a, b, c of σ → aσ + bσ³ + cσ⁵

# Amsel et al., "The Polar Express", arXiv 2505.16932, for singular values in [0.001, 1].
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_MARGIN = 1.01  # the same paper's guard against rounding past the end of a polynomial's range
COEFFICIENTS: dict[str, tuple[Quintic, ...]] = {
    "polar_express": (
        *((a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS),
        (1.875, -1.25, 0.375),
    ),
    "jordan": ((3.4445, -4.7750, 2.0315),),  # github.com/KellerJordan/Muon; NequIP's and torch's
}
PRECISIONS = ("auto", "bfloat16", "float32", "float64")
GRAM_ASPECT = 1.5  # columns per row above which iterating on the Gram matrix is less work


def _are_coefficients(value: Any) -> bool:
    if isinstance(value, str):
        return value in COEFFICIENTS
    rows = isinstance(value, tuple | list) and value and all(are(v, 3, is_number) for v in value)
    return bool(rows) or are(value, 3, is_number)


_STEPS = Range(lambda v: type(v) is int and 1 <= v <= 100, "a whole number from 1 to 100")
_QUINTICS = Range(_are_coefficients, f"{', '.join(COEFFICIENTS)}, (a, b, c) or a list of such")


@dataclass(frozen=True)
class Iteration(Options):
    ns_steps: int = option(5, _STEPS)
    coefficients: Any = option("polar_express", _QUINTICS)
    precision: str = option("auto", one_of(PRECISIONS))


def orthogonalize(
    matrices: Tensor,
    steps: int = Iteration.ns_steps,
    coefficients: Any = Iteration.coefficients,
    precision: str = Iteration.precision,
) -> Tensor:
    """Approximate U Vᵀ of each matrix U S Vᵀ: [..., rows, cols] -> the same shape and dtype.

    With the defaults, singular values above 0.001 of a matrix's Frobenius norm end within 0.15
    of 1. Zero stays zero. `coefficients` is a name, one (a, b, c), or one for each step, of which
    the last repeats. `precision` is that of the matrix products.
    """
    options = Iteration(*plain((steps, coefficients, precision)))
    for key, declared in Iteration.declared().items():
        declared.check(key, getattr(options, key), "orthogonalize")
    if matrices.ndim < 2 or not matrices.is_floating_point():
        raise ValueError(
            f"orthogonalize takes real matrices [..., rows, cols], not {matrices.dtype} of shape "
            f"{list(matrices.shape)}."
        )
    if matrices.numel() == 0:
        return matrices.clone()
    tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if tall else matrices
    batch = wide.reshape(-1, *wide.shape[-2:]).to(torch.promote_types(wide.dtype, torch.float32))
    with _torch.full_precision(matrices.device):
        result = polar_factor(batch.clone(), options).view(wide.shape)
    return (result.mT if tall else result).to(matrices.dtype)


def schedule(coefficients: Any, steps: int) -> tuple[Quintic, ...]:
    """One polynomial for each step."""
    table = COEFFICIENTS[coefficients] if isinstance(coefficients, str) else coefficients
    table = table if isinstance(table[0], Sequence) else [table]
    return tuple(table[min(k, len(table) - 1)] for k in range(steps))


def working_dtype(precision: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if dtype == torch.float64:
        return dtype
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float32


@torch.compiler.assume_constant_result
def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and _torch.cpu_has_bfloat16()


def polar_factor(x: Tensor, options: Iteration) -> Tensor:
    """[batch, rows, cols] with rows ≤ cols -> the same shape, in `precision`.

    `x` is overwritten. Zero padding does not change the result.
    """
    quintics = schedule(options.coefficients, options.ns_steps)
    dtype = working_dtype(options.precision, x.dtype, x.device)
    # The largest entry goes first: the squares in a norm would overflow or vanish.
    largest = torch.maximum(x.amax((1, 2), keepdim=True), x.amin((1, 2), keepdim=True).neg_())
    x = x.div_(largest.clamp_min_(torch.finfo(x.dtype).tiny))
    x = x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min_(1e-30)).to(dtype)
    if dtype == torch.bfloat16 or x.shape[2] <= GRAM_ASPECT * x.shape[1]:
        for a, b, c in quintics:
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    # The Gram matrix squares the condition number, so start afresh every few steps.
    x = _iterate_gram(x, quintics[:2])
    for start in range(2, len(quintics), 3):
        x = _iterate_gram(x, quintics[start : start + 3])
    return x


def _iterate_gram(x: Tensor, quintics: Sequence[Quintic]) -> Tensor:
    """The same steps on the small square matrices, with two products of the full width."""
    gram = torch.bmm(x, x.mT)
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    total = identity
    for k, (a, b, c) in enumerate(quintics):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        total = torch.bmm(factor, total) if k else factor
        if k + 1 < len(quintics):
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    return torch.bmm(total, x)
