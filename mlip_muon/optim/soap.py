"""SOAP: Adam in the eigenbasis of each block's gradient statistics (arXiv 2409.11321)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip_muon.optim.buckets import Bucket
from mlip_muon.optim.matrix_rule import MatrixRule, has_gradient
from mlip_muon.optim.newton_schulz import iterate, schedule, working_dtype
from mlip_muon.optim.optimizer import BlockOptimizer, Params
from mlip_muon.optim.plan import Entry
from mlip_muon.optim.rule import Options


class Side:
    """The statistics of the rows, or of the columns, of a bucket's matrices."""

    def __init__(self, count: int, size: int, like: Tensor) -> None:
        self.covariance = like.new_zeros(count, size, size)
        self.basis = torch.eye(size, dtype=like.dtype, device=like.device).repeat(count, 1, 1)
        self.values = like.new_zeros(count, size)

    def refresh(self, active: Tensor) -> Tensor:
        product = torch.bmm(self.covariance, self.basis)
        order = (self.basis * product).sum(1).clamp(min=0).argsort(dim=1, descending=True, stable=True)
        order = torch.where(active[:, 0], order, torch.arange(order.shape[1], device=order.device))
        floor = 1e-6 * product.abs().amax((1, 2), keepdim=True) + 1e-30
        product = (product / floor + self.basis).take_along_dim(order[:, None, :], 2)
        self.basis.copy_(torch.where(active, torch.linalg.qr(product).Q, self.basis))
        self.values.copy_(self.values.take_along_dim(order, 1))
        return order


class Statistics:
    def __init__(self, bucket: Bucket, max_side: int, like: Tensor) -> None:
        count, rows, cols = bucket.shape
        self.second = like.new_zeros(bucket.shape)
        self.steps = like.new_zeros(count, 1, 1)
        self.active = like.new_zeros(count, 1, 1, dtype=torch.bool)
        self.left = Side(count, rows, like) if rows <= max_side else None
        self.right = Side(count, cols, like) if cols <= max_side else None


class SOAPRule(MatrixRule):
    def __init__(self, params: list[Tensor], entries: Sequence[Entry], options: Options) -> None:
        limit = options["max_side"]
        super().__init__(params, entries, options, lambda s: (s[0] <= limit, s[1] <= limit))
        self.beta2, self.eps, self.period = options["beta2"], options["eps"], options["refresh"]
        self.orthogonalize = options["orthogonalize"]
        self.x = dict(options.get("x") or {})
        self.statistics = [Statistics(b, limit, self.buffer) for b in self.buckets.buckets]
        self.scales = self.buckets.per_matrix(lambda i, o: 0.2 * max(i, o) ** 0.5, self.buffer)
        self.rms = self.buckets.per_matrix(lambda i, o: 0.2 * (i * o) ** 0.5, self.buffer)

    def advance(self, ok: Tensor) -> None:
        grad = self.usable_gradient(ok)
        x = self.x
        self.velocity.lerp_(grad, ok * (1 - self.momentum))
        direction = torch.lerp(grad, self.velocity, self.momentum) if x.get("nesterov") else self.velocity
        changes = []
        for s, g, m, scale, rms in zip(self.statistics, self.buckets.gather(grad), self.buckets.gather(direction), self.scales, self.rms):
            active = has_gradient(g)
            s.active.copy_(active)
            s.steps.add_(active)
            t = s.steps.clamp(min=1)
            share = active * (1 - self.beta2) / (1 - self.beta2**t)
            sb = x.get("sb", self.beta2)
            sshare = active * (1 - sb) / (1 - sb**t)
            L, R = s.left, s.right
            a = g @ R.basis if R else g
            r = L.basis.mT @ a if L else a
            m = m @ R.basis if R else m
            m = L.basis.mT @ m if L else m
            s.second.lerp_(r.square(), share)
            second = s.second
            if x.get("kl"):
                b = L.basis.mT @ g if L else g
                def inv(v):
                    v = v / (v.mean(1, keepdim=True) + 1e-30)
                    return (v > 0) / (v + x.get("damp", 1e-3))
                first = (s.steps <= 1)[:, 0]
                il = torch.where(first, 1, inv(L.values))[:, :, None] if L else 1
                ir = torch.where(first, 1, inv(R.values))[:, None, :] if R else 1
                if L:
                    L.covariance.lerp_((a * ir) @ a.mT, sshare)
                    L.values.lerp_((r.square() * ir).sum(2), sshare[:, 0])
                if R:
                    R.covariance.lerp_(b.mT @ (b * il), sshare)
                    R.values.lerp_((r.square() * il).sum(1), sshare[:, 0])
            else:
                if L:
                    L.covariance.lerp_(g @ g.mT, sshare)
                if R:
                    R.covariance.lerp_(g.mT @ g, sshare)
            u = m / (second.sqrt() + self.eps)
            u = L.basis @ u if L else u
            u = u @ R.basis.mT if R else u
            if self.orthogonalize:
                u = iterate(u, schedule("polar_express", 5), self.dtype) * scale
            elif x.get("norm"):
                u = u * rms / (u.norm(dim=(1, 2), keepdim=True) + 1e-30)
            else:
                u = u / (1 - self.momentum**t)
            changes.append(u * (active * -self.lr))
        self.buffer[:-1] = self.buckets.scatter(changes)

    def apply(self, ok: Tensor, calls: int) -> None:
        if calls < self.period or calls % self.period == 0:
            for s in self.statistics:
                if s.left:
                    s.second.copy_(s.second.take_along_dim(s.left.refresh(s.active)[:, :, None], 1))
                if s.right:
                    s.second.copy_(s.second.take_along_dim(s.right.refresh(s.active)[:, None, :], 2))
        super().apply(ok, calls)


class SOAP(BlockOptimizer):
    matrix_rule: ClassVar = ("soap", SOAPRule)

    def __init__(self, params: Params, lr=0.03, *, weight_decay=0.0, momentum=0.9, beta2=0.99, eps=1e-8, refresh=10, max_side=512, orthogonalize=False, adam=None, compile=False, x=None):
        options = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, beta2=beta2, eps=eps, refresh=refresh, max_side=max_side, orthogonalize=orthogonalize, x=x)
        super().__init__(params, options, adam or {}, compile)
