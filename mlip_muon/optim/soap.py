"""SOAP: Adam in the eigenbasis of each block's gradients (Vyas et al., arXiv 2409.11321)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.buckets import SCALES, Bucket
from mlip_muon.optim.matrix_rule import MatrixRule
from mlip_muon.optim.newton_schulz import iterate, schedule, working_dtype
from mlip_muon.optim.optimizer import BlockOptimizer, Params
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import Options

TINY = 1e-30


def _sorted(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """The rows (axis 1) or columns (axis 2) of each matrix in its `order`, [count, size]."""
    return x.gather(axis, order.unsqueeze(3 - axis).expand_as(x))


class Side(NamedTuple):
    """The statistics of the rows, or of the columns, of a bucket: [count, size, size] each."""

    covariance: Tensor
    basis: Tensor

    def refresh(self, ok: Tensor) -> Tensor:
        """One step of orthogonal iteration. Returns the new order of the vectors, [count, size]."""
        product = torch.bmm(self.covariance, self.basis)
        # Padding has eigenvalue 0 and starts last: a stable sort keeps it from mixing in.
        values = (self.basis * product).sum(1).clamp(min=0) * ok
        order = values.argsort(dim=1, descending=True, stable=True)
        # A small shift keeps the vectors that the gradients have not reached as they are.
        shifted = product / (values.amax(1)[:, None, None] + TINY) + 1e-5 * self.basis
        basis = torch.linalg.qr(_sorted(shifted, order, 2)).Q
        self.basis.copy_(torch.where(ok, basis, self.basis))
        return order


class Statistics(NamedTuple):
    """A bucket's state. A side that is too long has none, and is not rotated."""

    second: Tensor  # [count, rows, cols], in the eigenbasis
    left: Side | None
    right: Side | None

    def rotate(self, x: Tensor) -> Tensor:
        x = torch.bmm(self.left.basis.mT, x) if self.left else x
        return torch.bmm(x, self.right.basis) if self.right else x

    def rotate_back(self, x: Tensor) -> Tensor:
        x = torch.bmm(self.left.basis, x) if self.left else x
        return torch.bmm(x, self.right.basis.mT) if self.right else x

    def observe(self, grad: Tensor, share: Tensor) -> None:
        self.second.lerp_(self.rotate(grad).square(), share)
        if self.left:
            self.left.covariance.lerp_(torch.bmm(grad, grad.mT), share)
        if self.right:
            self.right.covariance.lerp_(torch.bmm(grad.mT, grad), share)

    def refresh(self, ok: Tensor) -> None:
        if self.left:
            self.second.copy_(_sorted(self.second, self.left.refresh(ok), 1))
        if self.right:
            self.second.copy_(_sorted(self.second, self.right.refresh(ok), 2))


class SOAPRule(MatrixRule):
    """Each block's update is scaled to Muon's size, so the moments need no bias correction."""

    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        limit = options["max_side"]
        super().__init__(params, entries, options, lambda s: (s[0] <= limit, s[1] <= limit))
        self.beta2, self.period = options["beta2"], options["refresh"]
        self.eps = max(options["eps"], TINY**0.5)  # so that no power of it overflows
        self.power, self.warmup = options["power"], options["momentum_warmup"]
        self.quintics = schedule("polar_express", 5) if options["orthogonalize"] else None
        self.working = working_dtype("auto", self.dtype, self.device)
        self.statistics = [self._new_statistics(bucket, limit) for bucket in self.buckets.buckets]
        self.norms = self.buckets.per_matrix(
            lambda i, o: SCALES["adam"](i, o) * min(i, o) ** 0.5, self.buffer
        )

    def _new_statistics(self, bucket: Bucket, limit: int) -> Statistics:
        """The state of each block is its view of these, which no other bucketing would change."""
        count, *sizes = bucket.shape
        sides = []
        for size in sizes:
            eye = torch.eye(size, dtype=self.dtype, device=self.device) if size <= limit else None
            sides.append(
                None
                if eye is None
                else Side(eye.new_zeros(count, size, size), eye.repeat(count, 1, 1))
            )
        second = self.buffer.new_zeros(bucket.shape)
        for member in bucket.members:
            state, (rows, cols) = self.state[member.parameter], member.size
            state[f"second_{member.order}"] = second[member.rows, :rows, :cols]
            for name, side, size in zip(("left", "right"), sides, member.size, strict=True):
                for key, tensor in side._asdict().items() if side else ():
                    state[f"{name}_{key}_{member.order}"] = tensor[member.rows, :size, :size]
        return Statistics(second, *sides)

    def reset(self, state: dict[str, Tensor]) -> None:
        super().reset(state)
        for key, tensor in state.items():
            if "basis" in key:
                tensor.diagonal(dim1=1, dim2=2).fill_(1)

    def prepare(self, grads: list[Tensor | None], options: Options, calls: int) -> Tensor:
        # The bases start as identities, so they are refreshed at every step of the first period.
        self._is_due = calls < self.period or calls % self.period == 0
        momentum = min(options["momentum"], (calls + 1) / (calls + 1 + self.warmup))
        return super().prepare(grads, {**options, "momentum": momentum}, calls)

    def magnitude(self) -> Tensor:
        """A gradient whose square overflows would ruin the statistics."""
        return torch.dot(self.buffer, self.buffer)

    def advance(self, ok: Tensor) -> None:
        grad = self.usable_gradient(ok)
        self.velocity.lerp_(grad, ok * (1 - self.momentum))
        ahead = self.buckets.gather(torch.lerp(grad, self.velocity, self.momentum))
        changes = []
        for stats, g, present, m, norm in zip(
            self.statistics,
            self.buckets.gather(grad),
            self.buckets.has_gradient(grad),
            ahead,
            self.norms,
            strict=True,
        ):
            active = present.to(self.dtype)
            stats.observe(g, active * (1 - self.beta2))
            root = stats.second.sqrt()
            unit = 1 / (root.amax((1, 2), keepdim=True) + TINY)
            # On a CPU, `pow` takes twice as long as this.
            factor = (root.mul_(unit) + self.eps).log_().mul_(-2 * self.power).exp_()
            update = stats.rotate_back(stats.rotate(m * (active * unit)).mul_(factor))
            if self.quintics:
                update = iterate(update, self.quintics, self.working).to(self.dtype)
            length = torch.linalg.vector_norm(update, dim=(1, 2), keepdim=True)
            changes.append(update * (norm * -self.lr / (length + TINY)))
        self.buckets.scatter(changes, self.buffer)

    def apply(self, ok: Tensor) -> None:
        if self._is_due:
            for stats in self.statistics:
                stats.refresh(ok)
        super().apply(ok)


class SOAP(BlockOptimizer):
    """SOAP on every matrix block of a model, and AdamW on the rest. It is used as `Muon` is.

    Args:
        params: The model, groups or parameters, as for `Muon`.
        lr: The learning rate before annealing, on the scale of `Muon`'s.
        anneal: A step's rate is `lr / (1 + anneal × S)`, where S sums the squares of the rates
            of all steps before it. 0 leaves the rate as it is given.
        weight_decay: Decoupled weight decay. Biases, norms and gains get none.
        momentum: The share of the past in the Nesterov momentum.
        momentum_warmup: The momentum of step t is at most t / (t + this).
        beta2: The share of the past in the second moments and the covariances.
        power: Of the second moment, by which the momentum is divided. Adam's is 0.5.
        eps: The floor under the root of the second moment, relative to a block's largest.
        refresh: Steps between updates of the eigenbases.
        max_side: The longest side of a block that is rotated. It bounds time and memory.
        orthogonalize: Whether to orthogonalize SOAP's update, as Muon does its momentum.
        adam: Options for the rest, as for `Muon`, and `anneal`. `lr_ratio` is 0.15 by default.
        compile: Whether to compile the step, but for the refresh, into one graph.
    """

    matrix_rule: ClassVar = ("soap", SOAPRule)
    adamw_defaults: ClassVar = {"lr_ratio": 0.15}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.4,
        *,
        anneal: float = 1.0,
        weight_decay: float = 0.0,
        momentum: float = 0.985,
        momentum_warmup: float = 5.0,
        beta2: float = 0.9,
        power: float = 0.65,
        eps: float = 1e-5,
        refresh: int = 10,
        max_side: int = 128,
        orthogonalize: bool = False,
        adam: Mapping[str, Any] | None = None,
        compile: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "anneal": anneal,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "momentum_warmup": momentum_warmup,
            "beta2": beta2,
            "power": power,
            "eps": eps,
            "refresh": refresh,
            "max_side": max_side,
            "orthogonalize": orthogonalize,
        }
        super().__init__(params, options, adam or {}, compile)
