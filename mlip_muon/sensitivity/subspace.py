"""A random subspace of a model's weights, and small moves inside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class Subspace:
    """Each weight has a random slot and sign, and counts in units of its tensor's size."""

    def __init__(self, weights: Sequence[Tensor], size: int, seed: int) -> None:
        self.weights, self.size = weights, size
        random = np.random.RandomState(seed)  # whose numbers are the same in every NumPy
        self._slots, self._factors = [], []
        for weight in weights:
            codes = torch.from_numpy(random.randint(2 * size, size=weight.numel(), dtype=np.int64))
            unit = weight.detach().double().square().mean().sqrt().item()
            self._slots.append((codes // 2).to(weight.device))
            self._factors.append(((codes % 2 * 2 - 1) * unit).to(weight))

    def project(self, grads: Sequence[Tensor]) -> Tensor:
        """A gradient by each weight -> [size], on the CPU."""
        total = grads[0].new_zeros(self.size, dtype=torch.float64)
        for grad, slots, factors in zip(grads, self._slots, self._factors, strict=True):
            total.index_add_(
                0, slots.to(total.device), (grad.flatten() * factors.to(grad)).to(total)
            )
        return total.cpu()

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[None]:
        """Inside, the model has its weights plus this `step`, [size]. Its own are never written."""
        own = [weight.data for weight in self.weights]
        try:
            for weight, slots, factors in zip(
                self.weights, self._slots, self._factors, strict=True
            ):
                change = (step.to(factors)[slots] * factors).view(weight.shape)
                weight.data = weight.data + change.to(weight)
            yield
        finally:
            for weight, data in zip(self.weights, own, strict=True):
                weight.data = data


def free_directions(probes: Tensor, count: int, ridge: float, generator: torch.Generator) -> Tensor:
    """[count, size]: Gaussian draws of covariance ridge (PᵀP + ridge)⁻¹, for P of [probes, size].

    They are standard noise, less what the probes would notice.
    """
    values, vectors = torch.linalg.eigh(probes @ probes.T)
    root = (values.clamp(min=0) + ridge).sqrt()
    removed = 1 / (root * (root + ridge**0.5))  # (1 − √(ridge / (value + ridge))) / value
    noise = torch.randn(
        count, probes.shape[1], generator=generator, dtype=probes.dtype, device="cpu"
    )
    return noise - ((noise @ probes.T @ vectors) * removed) @ vectors.T @ probes
