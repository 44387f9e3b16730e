"""Follow the eigenvectors of the covariances of a batch's rows and columns."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-30
SHIFT = 1e-5  # of the largest eigenvalue; it keeps vectors that no gradient has reached as they are
HOUSEHOLDER = ("cpu",)  # where that QR is faster than the one of `orthonormalize`


class State(NamedTuple):
    """A side that is not rotated has no covariance and no basis."""

    exp_avg_sq: Tensor  # [count, rows, cols], in the bases
    left_covariance: Tensor | None  # [count, rows, rows]
    left_basis: Tensor | None
    right_covariance: Tensor | None  # [count, cols, cols]
    right_basis: Tensor | None
    momentum: Tensor | None = None  # [count, elements, rows, cols], if it is kept in the bases

    def sides(self) -> list[tuple[int, Tensor, Tensor]]:
        """The axis, the covariance and the basis of each side that is rotated."""
        both = (1, *self[1:3]), (2, *self[3:5])
        return [(axis, x, basis) for axis, x, basis in both if x is not None and basis is not None]


def init(batch: Tensor, rotated: range) -> State:
    """With a basis for each side whose length is in that range."""
    count, _, rows, cols = batch.shape
    sides: list[Tensor | None] = []
    for size in rows, cols:
        zeros = batch.new_zeros(count, size, size) if size in rotated else None
        sides += zeros, None if zeros is None else zeros + _identity(zeros)
    return State(batch.new_zeros(count, rows, cols), *sides)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def rotate(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """leftᵀ x right, of [count, rows, ..., cols]. Either side is one product for all between."""
    x = x if left is None else torch.bmm(left.mT, x.flatten(2)).view(x.shape)
    return x if right is None else torch.bmm(x.flatten(1, -2), right).view(x.shape)


def rotate_back(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    return rotate(x, None if left is None else left.mT, None if right is None else right.mT)


def iterate(covariance: Tensor, exp_avg_sq: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """One step of orthogonal iteration, on a covariance as its present basis sees it.

    It gives the rotation to the next basis, and `exp_avg_sq` in the order of that along `axis`.
    """
    # Padding has eigenvalue 0 and starts last: a stable sort keeps it from mixing in.
    values = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    order = values.argsort(dim=1, descending=True, stable=True)
    exp_avg_sq = exp_avg_sq.gather(axis, order.unsqueeze(3 - axis).expand_as(exp_avg_sq))
    shifted = covariance / (values.amax(1).view(-1, 1, 1) + TINY)
    shifted.diagonal(dim1=1, dim2=2).add_(SHIFT)
    # It is symmetric, and whole rows move faster than columns.
    rows = order.unsqueeze(2).expand_as(shifted)
    shifted = shifted.gather(1, rows).mT
    if shifted.device.type in HOUSEHOLDER:
        return torch.linalg.qr(shifted).Q, exp_avg_sq
    found, is_sound = orthonormalize(shifted)
    permutation = _identity(found).expand_as(found).gather(1, rows).mT
    return torch.where(is_sound, found, permutation), exp_avg_sq


def orthonormalize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q of each [count, n, n] = QR, and as [count, 1, 1] whether its columns were independent.

    CUDA runs `torch.linalg.qr` on one matrix at a time, but batches Cholesky's factorization.
    That squares the condition number, so it takes float64, and a second pass to mend the first.
    Columns need no scaling: the factor absorbs it.
    """
    q = x.double()
    for _ in range(2):
        lower, failed = torch.linalg.cholesky_ex(torch.bmm(q.mT, q))
        q = torch.linalg.solve_triangular(lower, q.mT, upper=False).mT
    q = q.to(x.dtype)
    stretch = (q * q).sum(1).log_().abs_().amax(1).add_(failed)  # 0 if all went well
    return q, (stretch < 1e-4).view(-1, 1, 1)


def refresh(states: Iterable[State], is_due: Tensor) -> None:
    """With `is_due` of 0 or 1, `lerp` picks as `where` does, and is far faster on a CPU."""
    for state in (x for x in states if x.sides()):
        for old, new in zip(state, refreshed(state), strict=True):
            if old is not None and new is not None and new is not old:
                old.lerp_(new, is_due)


def refreshed(state: State) -> State:
    """The next bases. A state with a momentum keeps that, and its covariances, in the bases."""
    exp_avg_sq, momentum = state.exp_avg_sq, state.momentum
    sides: list[Tensor | None] = [None] * 4
    rotations: list[Tensor | None] = [None, None]
    for axis, covariance, basis in state.sides():
        seen = rotate(covariance, basis, basis) if momentum is None else covariance
        rotation, exp_avg_sq = iterate(seen, exp_avg_sq, axis)
        covariance = covariance if momentum is None else rotate(covariance, rotation, rotation)
        # Rounding would add up over a long run. A Newton–Schulz step takes it out.
        basis = torch.bmm(basis, rotation)
        basis = torch.baddbmm(basis, basis, torch.bmm(basis.mT, basis), beta=1.5, alpha=-0.5)
        sides[2 * axis - 2 : 2 * axis] = covariance, basis
        rotations[axis - 1] = rotation
    if momentum is not None:
        momentum = rotate(momentum.transpose(1, 2), *rotations).transpose(1, 2)
    return State._make([exp_avg_sq, *sides, momentum])
