"""Follow the eigenvectors of a batch of slowly changing covariances."""

from typing import Any

import torch
from torch import Tensor

TINY = 1e-30
SHIFT = 1e-5  # of the largest eigenvalue; it keeps vectors that no gradient has reached as they are
HOUSEHOLDER = ("cpu",)  # where that QR is faster than the one of `orthonormalize`


def start(batch: Tensor, axis: int, longest: int) -> tuple[Tensor | None, Tensor | None]:
    """The covariance and the basis of one side of each block. A side that is too long has none."""
    size = batch.shape[axis]
    if size > longest:
        return None, None
    covariance = batch.new_zeros(len(batch), size, size)
    return covariance, covariance + torch.eye(size, dtype=batch.dtype, device=batch.device)


def rotate(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    x = x if left is None else torch.bmm(left.mT, x)
    return x if right is None else torch.bmm(x, right)


def rotate_back(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    x = x if left is None else torch.bmm(left, x)
    return x if right is None else torch.bmm(x, right.mT)


def refresh(state: Any, options: Any) -> Any:
    """For a state with `second`, and a `covariance` and a `basis` on its `left` and `right`."""
    second, left, right = state.second, state.left_basis, state.right_basis
    if left is not None:
        left, second = iterate(state.left_covariance, left, second, 1)
    if right is not None:
        right, second = iterate(state.right_covariance, right, second, 2)
    return state._replace(second=second, left_basis=left, right_basis=right)


def iterate(covariance: Tensor, basis: Tensor, second: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """One step of orthogonal iteration: the next basis, and `second` in its order along `axis`."""
    product = torch.bmm(covariance, basis)
    order, peak, second = _sorted((basis * product).sum(1), second, axis)
    columns = order.unsqueeze(1).expand_as(basis)
    found, is_sound = orthonormalize(product.div_(peak).add_(basis, alpha=SHIFT).gather(2, columns))
    return torch.where(is_sound, found, basis.gather(2, columns)), second


def turn(covariance: Tensor, second: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The same, for a covariance that is kept in its basis. The result is in that basis too."""
    order, peak, second = _sorted(covariance.diagonal(dim1=1, dim2=2), second, axis)
    shifted = covariance / peak
    shifted.diagonal(dim1=1, dim2=2).add_(SHIFT)
    # It is symmetric, and whole rows move faster than columns.
    shifted = shifted.gather(1, order.unsqueeze(2).expand_as(shifted)).mT
    if shifted.device.type in HOUSEHOLDER:
        return torch.linalg.qr(shifted).Q, second
    found, is_sound = orthonormalize(shifted)
    unturned = torch.zeros_like(found).scatter_(1, order.unsqueeze(1), 1.0)
    return torch.where(is_sound, found, unturned), second


def _sorted(values: Tensor, second: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order of the eigenvalues, the largest as [count, 1, 1], and `second` in that order."""
    # Padding has eigenvalue 0 and starts last: a stable sort keeps it from mixing in.
    values = values.clamp(min=0)
    order = values.argsort(dim=1, descending=True, stable=True)
    second = second.gather(axis, order.unsqueeze(3 - axis).expand_as(second))
    return order, values.amax(1).view(-1, 1, 1) + TINY, second


def orthonormalize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q of each [count, n, n] = QR, and as [count, 1, 1] whether its columns were independent.

    CUDA runs `torch.linalg.qr` on one matrix at a time, but batches Cholesky's factorization.
    That squares the condition number, which the shift bounds. So float64 leaves the precision of
    float32, and a second pass gives its own. Columns need no scaling: the factor absorbs it.
    """
    q = x.double()
    for _ in range(2 if x.dtype == torch.float64 else 1):
        lower, failed = torch.linalg.cholesky_ex(torch.bmm(q.mT, q))
        q = torch.linalg.solve_triangular(lower, q.mT, upper=False).mT
    q = q.to(x.dtype)
    stretch = (q * q).sum(1).log_().abs_().amax(1).add_(failed)  # 0 if all went well
    return q, (stretch < 1e-2).view(-1, 1, 1)
